"""``open_run`` and ``Run``: the public way to read a recorded run."""

import os
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from layerscope._api import versions
from layerscope._api.incident import Incident
from layerscope._diagnose import precision
from layerscope._errors import UnsupportedError, UsageError, whole_number
from layerscope._query.outline import RunFiles
from layerscope._query.selection import TensorSelection, read_histogram, read_signal_rows
from layerscope._query.source import RunSource
from layerscope._store.incidents import find_incidents
from layerscope._store.reader import RunReader
from layerscope._store.snapshots import size_cap
from layerscope._store.tables import frames
from layerscope._store.tables.missing_ranks import missing_ranks
from layerscope._store.tables.parquet import TableName
from layerscope._store.tables.selection import Steps
from layerscope._views.notebook import run_card

if TYPE_CHECKING:
    import xarray as xr

    from layerscope._api.plots import Plots

_PHASE_TABLES: dict[str, TableName] = {"train": "stats", "validation": "validation"}


class Histogram(NamedTuple):
    """The histogram of one tensor at one step, as ``Run.histogram`` returns it.

    Attributes:
        edges: The borders of the bins, in rising order. There is one more than there are bins.
        counts: How many finite elements lie from ``edges[i]`` up to ``edges[i + 1]``. Of a large
            tensor, they may be the counts of a sample.

    Examples:
        >>> run = layerscope.open_run(example_run)
        >>> edges, counts = run.histogram("head.weight", kind="weight", step=0)
        >>> len(edges) - len(counts), int(counts.sum())
        (1, 120)
    """

    edges: NDArray[np.float64]
    counts: NDArray[np.int64]


def open_run(
    path: str | os.PathLike[str],
    *,
    storage_options: Mapping[str, Any] | None = None,
    version: str | None = None,
    attempt: int | None = None,
    rank: int | None = None,
) -> "Run":
    """Open a recorded run, whether it is finished or still being written.

    Reading needs no machine learning framework. Each query sees all that was flushed before it
    began.

    Args:
        path: The run's folder, or its URL, such as ``"s3://bucket/runs/a"``.
        storage_options: The settings and credentials for a URL's storage.
        version: A commit's id, a tag or a branch of a run that was recorded with
            ``store="icechunk"``. By default, the latest.
        attempt: Show the run as this attempt left it, before any later resume. Attempts count from
            0. It cannot be given together with ``version``.
        rank: Show only this rank's own rows. By default, the ranks of a distributed job are merged.

    Returns:
        The run. Its rows are read only when a query asks for them.

    Examples:
        >>> run = layerscope.open_run(example_run)
        >>> run.meta["status"], len(run.steps())
        ('finished', 40)
    """
    if version is not None and attempt is not None:
        raise UsageError("A version belongs to one attempt. Give version or attempt, not both.")
    reader = RunReader(path, storage_options, attempt, rank=rank)
    if version is None:
        return Run(reader)
    return Run(versions.reader_at(reader, version), version)


class Run:
    """A recorded run, to query and plot. Get one from ``open_run``.

    Tables are pandas DataFrames. A damaged file gives a ``LayerscopeWarning``, and the query
    returns the rest. A run can be pickled, and then opens itself again in the other process.

    Examples:
        >>> run = layerscope.open_run(example_run)
        >>> grads = run.stats(kind="grad", name="head.*", steps=slice(10, 20))
        >>> sorted(set(grads["name"])), len(grads)
        (['head.bias', 'head.weight'], 20)
        >>> run.tensor("head.weight", step=10).shape
        (10, 12)
    """

    def __init__(self, reader: RunReader, version: str | None = None) -> None:
        self._source = RunSource(reader, version)

    @property
    def path(self) -> str:
        """The run's absolute path, or its URL."""
        return self._source.path

    @property
    def meta(self) -> dict[str, Any]:
        """How the run was recorded, how it ended, and what it lacks.

        Beside the recorder's settings, it has ``format_version``, ``created``, ``status``,
        ``error`` and ``attempts``. What is lacking is listed under ``gaps``, ``missing_ranks``,
        ``unobserved``, ``thinned``, ``thinned_snapshots`` and ``damaged``. ``status`` is
        ``"running"`` while the recorder lives. ``grad`` tells whether that kind is taken
        ``"before_clipping"`` or ``"after_clipping"``.
        """
        reader, catalog = self._source.reader, self._source.catalog()
        reader.check_footers()
        attempts = reader.attempts.describe()
        return {
            **reader.manifest["meta"],
            "format_version": reader.manifest["format_version"],
            "created": reader.manifest.get("created"),
            "status": attempts[-1]["status"],
            "error": attempts[-1]["error"],
            "attempts": attempts,
            "gaps": [dict(gap) for gap in catalog.gaps],
            "missing_ranks": missing_ranks(reader),
            "unobserved": [dict(item) for item in catalog.unobserved],
            "thinned": reader.thinned(),
            "thinned_snapshots": size_cap.read_drop_notes(reader.folder),
            "damaged": [{"file": name, "reason": why} for name, why in reader.damaged.items()],
        }

    @property
    def hparams(self) -> dict[str, bool | int | float | str | None]:
        """The run's hyperparameters, as a flat dict in which nested names are joined with dots."""
        return self._source.reader.hparams

    @property
    def layers(self) -> pd.DataFrame:
        """A table with one row for each layer.

        Its columns are ``layer``, ``type``, ``parameters``, ``leaf``, ``order`` and ``called``.
        ``order`` ranks the layers by their first recorded output, so a parent follows its children.
        For a layer with no recorded output it is missing, and ``called`` is false.
        """
        return frames.layer_frame(self._source.catalog())

    @property
    def tensors(self) -> pd.DataFrame:
        """A table with one row for each tensor.

        Its columns are ``name``, ``role``, ``layer``, ``shape``, ``dtype`` and ``aliases``, and
        each parameter's latest ``frozen``, ``optimizer`` and ``group``.
        """
        return frames.tensor_frame(self._source.catalog())

    @property
    def incident(self) -> Incident | None:
        """The step at which a harmful NaN or infinity first appeared, or None if none was kept."""
        found = find_incidents(self._source.reader, with_spikes=False)
        return Incident(*found[0]) if found else None

    @property
    def incidents(self) -> list[Incident]:
        """All the steps that were kept, in order: the spikes, and the first NaN or infinity."""
        return [Incident(*found) for found in find_incidents(self._source.reader)]

    @cached_property
    def plot(self) -> "Plots":
        """The methods that draw the run with Matplotlib, such as ``run.plot.heatmap()``."""
        from layerscope._api.plots import Plots  # matplotlib is slow to load.

        return Plots(self._source, _source_of_other)

    def stats(
        self,
        kind: str | Iterable[str] | None = None,
        name: str | Iterable[str] | None = None,
        steps: Steps = None,
        *,
        phase: str | None = None,
    ) -> pd.DataFrame:
        """Return the recorded statistics of the chosen tensors.

        The result must fit in memory. On a long run, choose fewer rows, or aggregate with ``sql``.

        Args:
            kind: A kind, such as ``"grad"``, or a list of kinds. By default, all.
            name: A tensor's name, an alias or a glob, or a list of them. Only ``*`` and ``?`` are
                wildcards. By default, all.
            steps: A step's number, or a range, slice or list of them. By default, all.
            phase: ``"train"``, or ``"validation"`` for the inputs and activations of the first
                batches of PyTorch's validation passes. There, ``step`` is the step that the pass
                follows, and ``call`` is the batch's number. The default is the training's rows, and
                the validation that torchember's ``mark`` has tagged.

        Returns:
            One row for each tensor, step and call, sorted by step and then in the order observed.
                It is empty if nothing matches. The columns are the stored statistics, such as
                ``mean``, ``std`` and ``norm``, then ``sampled`` (whether the histogram came from a
                sample), then one for each tag that ``Recorder.mark`` set.

        Examples:
            >>> run = layerscope.open_run(example_run)
            >>> run.stats("weight", "head.weight", steps=[0, 5])[["step", "name", "count"]]
               step         name  count
            0     0  head.weight    120
            1     5  head.weight    120
        """
        if not (phase is None or (isinstance(phase, str) and phase in _PHASE_TABLES)):
            raise UsageError(f"phase must be 'train' or 'validation'; got {phase!r:.80}.")
        catalog = self._source.catalog()
        marks = catalog.validation_tags
        # An iterator could not be read for both tables.
        kind = list(kind) if isinstance(kind, Iterator) else kind
        name = list(name) if isinstance(name, Iterator) else name
        steps = list(steps) if isinstance(steps, Iterator) else steps

        def read(table: TableName) -> pd.DataFrame:
            stored = self._source.reader.schema(table).names
            columns = [column for column in stored if column != "histogram"]
            rows = TensorSelection(self._source, kind, name, table).read(columns, steps)
            frame = frames.to_frame(rows, ["step", "order"])
            frame["sampled"] = frame["sample"] < frame["count"]
            if marks:
                frame["mark"] = frames.marks_of(frame, marks) if table == "validation" else -1
            return frame

        frame = read(_PHASE_TABLES[phase or "train"])
        if marks and phase is None and len(marked := read("validation").query("mark >= 0")):
            frame = pd.concat([frame, marked]).sort_values("step", kind="stable", ignore_index=True)
        return frames.with_tags(frame, catalog.tags, marks.values())

    def scalars(self) -> pd.DataFrame:
        """Return the values that were logged with ``Recorder.log``.

        Returns:
            The columns ``step``, ``name`` and ``value``, sorted by step and name. A value that was
                logged several times in one step has a row for each, in order.
        """
        frame = self._scalars("user")
        # The order between names would otherwise change as files are merged.
        return frame.sort_values(["step", "name"], kind="stable", ignore_index=True)

    def signals(
        self,
        name: str | Iterable[str] | None = None,
        layer: str | Iterable[str] | None = None,
        steps: Steps = None,
    ) -> pd.DataFrame:
        """Return what was measured of attention, routers, output logits and Adam.

        Args:
            name: A signal, such as ``"attention_logit_max"``, or a list of them. By default, all.
            layer: A layer's name or a glob, or a list of them. By default, all.
            steps: A step's number, or a range, slice or list of them. By default, all.

        Returns:
            The columns ``step``, ``layer``, ``name``, ``index`` and ``value``, sorted by the first
                four. ``index`` is the head or the expert, and is missing where there is neither.

        Examples:
            >>> list(layerscope.open_run(example_run).signals("adam_rms", layer="head*"))
            ['step', 'layer', 'name', 'index', 'value']
        """
        return frames.signal_frame(read_signal_rows(self._source, name, layer, steps))

    def steps(self) -> pd.DataFrame:
        """Return what the recorder noted of each step.

        Returns:
            One row for each step, with ``time`` (when it ended), ``recorded`` (whether it has
                statistics), ``skipped`` (not applied), the seconds that each phase took, the
                learning rates, ``grad_norm_before_clip`` if the gradient is clipped, and a column
                for each tag.
        """
        frame = frames.step_frame(self._scalars("recorder"))
        return frames.with_tags(frame, self._source.catalog().tags)

    def resources(self) -> pd.DataFrame:
        """Return the samples of CPU, memory, disk and GPU use that were taken during the run.

        Returns:
            One row for each sample of each rank, with its ``step``, ``time``, ``attempt`` and
                ``rank``, and a column for each measurement.
        """
        return frames.resource_frame(self._source.reader)

    def histogram(self, name: str, *, kind: str, step: int, call: int = 0) -> Histogram:
        """Return one tensor's histogram at one step.

        Unless the tensor was sampled, ``np.histogram(values, edges)`` gives the same counts.

        Args:
            name: The tensor's name, or an alias.
            kind: The tensor's kind, such as ``"weight"`` or ``"activation"``.
            step: The step's number.
            call: Which call of a layer that runs several times in a step, counting from 0.

        Returns:
            The ``edges`` and ``counts``, from the first bin that is not empty to the last.

        Raises:
            NotRecordedError: If there is no such histogram. It names the nearest steps, or a close
                name.
        """
        if not (isinstance(name, str) and isinstance(kind, str)):
            raise UsageError("A histogram is of one name and one kind, each a string.")
        step, call = whole_number(step, "step"), whole_number(call, "call")
        return Histogram(*read_histogram(self._source, name, kind, step, call))

    def precision(
        self,
        kind: str | Iterable[str] | None = None,
        name: str | Iterable[str] | None = None,
        steps: Steps = None,
        *,
        scale: float = 1.0,
    ) -> pd.DataFrame:
        """Report what each tensor would lose in a cast to float16 or to a float8 format.

        It works from the stored histograms, and reads them as a stream.

        Args:
            kind: A kind, or a list of kinds. By default, all.
            name: A tensor's name, an alias or a glob, or a list of them. By default, all.
            steps: A step's number, or a range, slice or list of them. By default, all.
            scale: Multiply the values by this first. Gradients are stored unscaled, so give the
                loss scale that you would use.

        Returns:
            One row for each floating-point tensor and format. ``underflow``, ``subnormal`` and
                ``overflow`` are shares from 0 to 1, of the finite elements of all the chosen steps.
        """
        selection = TensorSelection(self._source, kind, name)
        return precision.precision_report(selection.batches(precision.COLUMNS, steps), scale)

    def tensor(
        self, name: str, *, step: int, kind: str = "weight", call: int = 0, index: Any = None
    ) -> NDArray[Any]:
        """Return a tensor exactly as a snapshot stored it.

        Args:
            name: The tensor's name, or an alias.
            step: The snapshot's step.
            kind: The tensor's kind. One from ``Recorder.save`` has the kind ``"custom"``, and is
                also found by default if no weight has its name.
            call: Which call of a layer that runs several times in a step, counting from 0.
            index: A basic NumPy index, such as ``np.s_[0, 2:5]``. Only the chunks that it touches
                are read.

        Returns:
            The values in their own dtype. bfloat16 and float8 use the types of ``ml_dtypes``.

        Raises:
            NotRecordedError: If there is no such snapshot. It names the nearest steps, or a close
                name.
        """
        return self._source.snapshots.query(name, kind, call).read(step, index)

    def history(
        self, name: str, *, kind: str = "weight", call: int = 0, steps: Steps = None
    ) -> "xr.DataArray":
        """Return one tensor over all the steps at which it was stored.

        Args:
            name: The tensor's name, or an alias.
            kind: The tensor's kind.
            call: Which call of a layer that runs several times in a step, counting from 0.
            steps: A step's number, or a range, slice or list of them. If the tensor's shape or
                dtype changes during the run, choose steps over which it does not.

        Returns:
            An xarray array with the dimensions ``step``, ``dim_0``, ``dim_1`` and so on. Indexing
                it reads nothing, but arithmetic loads all that is selected, so select first.
        """
        return self._source.snapshots.query(name, kind, call).history(steps)

    def snapshots(self) -> pd.DataFrame:
        """List the full tensors that the run has stored.

        Returns:
            One row for each tensor, step and call, with ``step``, ``kind``, ``name``, ``call``,
                ``dtype``, ``shape``, ``stored_bytes``, ``hash`` and ``tag``. Rows with the same
                ``hash`` have the same values.
        """
        return self._source.snapshots.frame()

    def versions(self) -> pd.DataFrame:
        """List the versions of a run that was recorded with ``store="icechunk"``.

        Returns:
            One row for each commit on any branch, oldest first, with ``id``, ``step`` (of its last
                snapshot), ``attempt``, ``time``, ``message``, ``branches`` and ``tags``.
        """
        return versions.log(self._source.reader)

    def tag(self, name: str, version: str | None = None) -> str:
        """Give a permanent name to a version of a run that was recorded with ``store="icechunk"``.

        A tag never moves, so a name that is taken is refused.

        Args:
            name: The tag: up to 100 ASCII letters, digits and ``. _ = -``, starting with a letter
                or a digit.
            version: A commit's id, a tag or a branch. By default, the version that is open.

        Returns:
            The id of the commit that was tagged.
        """
        chosen = self._source.version if version is None else version
        return versions.tag(self._source.reader, name, chosen)

    def sql(self, query: str) -> pd.DataFrame:
        """Run a DuckDB query over the run's tables.

        Rows are streamed, so an aggregate works on a run that is larger than memory. A query cannot
        reach other files or the network.

        Args:
            query: SQL over the tables ``stats``, ``validation``, ``scalars``, ``signals`` and
                ``events``. Those whose names begin with ``rank_``, as in ``rank_stats``, have the
                rows of every rank, unmerged.

        Returns:
            The query's result.

        Examples:
            >>> run = layerscope.open_run(example_run)
            >>> run.sql("SELECT count(*) AS n FROM scalars WHERE name = 'loss'")["n"].item()
            40
        """
        from layerscope._store.tables.sql import run_query  # Only this method needs DuckDB loaded.

        return run_query(self._source.reader, query)

    def __reduce__(self) -> tuple[Any, ...]:
        return Run, (self._source.reader, self._source.version)

    def __repr__(self) -> str:
        status, layers = self._source.reader.status(), len(self._source.catalog().layers)
        return f"<Run {self.path!r}: {status}, {self._describe_steps()}, {layers} layers>"

    def _repr_html_(self) -> str:
        return run_card(self._source, self._describe_steps(), self.meta, self.scalars())

    def _describe_steps(self) -> str:
        span = RunFiles.of(self._source.reader).span()
        return f"steps {span[0]}-{span[1]}" if span else "no steps"

    def _scalars(self, source: str) -> pd.DataFrame:
        """Return the scalars that the ``"user"`` logged, or those of the ``"recorder"``."""
        rows = self._source.reader.read(
            "scalars", columns=["step", "name", "value"], kinds=[source]
        )
        return frames.to_frame(rows, ["step"])


def source_of(run: Run) -> RunSource:
    """Return the stored data behind a run. This is the one way in for code outside ``Run``."""
    return run._source


def _source_of_other(other: object) -> RunSource:
    """Return the source of a second run, which a user may give as a ``Run`` or as a path."""
    if not isinstance(other, Run | str | os.PathLike):
        raise UnsupportedError(f"other must be a run or a run's path; got {other!r:.80}.")
    return source_of(other if isinstance(other, Run) else open_run(other))
