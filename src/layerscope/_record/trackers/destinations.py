"""Finds the user's own run in W&B, MLflow or TensorBoard, and writes into it with their clients.

No run is ever started here, and no library is imported before the program has imported it.
"""

import gc
import os
import sys
import textwrap
import time
from collections.abc import Sequence
from typing import Any

from layerscope._diagnose.finding import Finding
from layerscope._frameworks import private_names
from layerscope._record.trackers.calls import SUMMARY_WRITERS, folder_of, held_out_part
from layerscope._record.trackers.curves import PREFIX, Point
from layerscope._util.optional import import_optional

# W&B allows 4,096 characters in an alert, and MLflow 5,000 in a tag.
_LONGEST_TEXT = 4000
_MOST_METRICS = 1000
# W&B passes alerts on to Slack, where these would make links and mentions.
_INERT = str.maketrans({"<": "\u2039", ">": "\u203a", "@": "\uff20"})


class Destination:
    """One tracker's side of forwarding. A ``run`` is what `Call.run` holds.

    Attributes:
        title: The tracker's name in messages.
        start: What a program does to have a run there.
    """

    title: str
    start: str

    def run_at_start(self) -> Any:
        """Return the run that is under way as the recording starts, on the program's thread."""
        return self.active_run()

    def active_run(self) -> Any:
        """Return the run that is under way, if that can be told without a call of the program's."""
        return None

    def is_same(self, run: Any, other: Any) -> bool:
        """Tell whether two calls address the same run."""
        return bool(run == other)

    def after_end(self, run: Any) -> Any:
        """Return what to write to once the program has ended this run, or None if nothing."""
        return run

    def write(self, run: Any, points: Sequence[Point], findings: Sequence[Finding]) -> None:
        """Send points and findings. This may block or raise."""
        raise NotImplementedError


class Wandb(Destination):
    """Adds to the row that the program commits next, since a commit would move its step."""

    title, start = "W&B", "call wandb.init"

    def __init__(self) -> None:
        self._prepared: Any = None

    def active_run(self) -> Any:
        return getattr(sys.modules.get("wandb"), "run", None)

    def after_end(self, run: Any) -> Any:
        return None

    def write(self, run: Any, points: Sequence[Point], findings: Sequence[Finding]) -> None:
        if run is not self._prepared:
            self._prepared = run
            run.define_metric(f"{PREFIX}/*", step_metric=f"{PREFIX}/step")
        if points:
            # A row holds one value of each key.
            step = points[-1].step
            row = {k: x for point in points if point.step == step for k, x in point.values.items()}
            run.log(row | {f"{PREFIX}/step": step}, commit=False)
        for finding in findings:
            text = _text(finding)
            run.summary[f"{PREFIX}/finding/{finding.kind}"] = text
            level = "ERROR" if finding.severity == "error" else "WARN"
            run.alert(f"{PREFIX}: {finding.kind}", text.translate(_INERT), level)


class Mlflow(Destination):
    """Addresses the run by its id, since MLflow's active run belongs to the program's thread."""

    title, start = "MLflow", "call mlflow.start_run"

    def run_at_start(self) -> Any:
        mlflow = sys.modules.get("mlflow")
        return self._with_client(mlflow and mlflow.active_run())

    def active_run(self) -> Any:
        # It is None while the program's thread is still importing MLflow.
        if not hasattr(sys.modules.get("mlflow"), "active_run"):
            return None
        of_any_thread = private_names.find("mlflow.tracking.fluent:_get_latest_active_run")
        return self._with_client(of_any_thread and of_any_thread())

    def is_same(self, run: Any, other: Any) -> bool:
        return bool(run[1] == other[1])

    def write(self, run: Any, points: Sequence[Point], findings: Sequence[Finding]) -> None:
        (client, run_id), entities = run, sys.modules["mlflow.entities"]
        for finding in findings:
            client.set_tag(run_id, f"{PREFIX}/finding/{finding.kind}", _text(finding), True)
        now = int(time.time() * 1000)
        metrics = [
            entities.Metric(key, value, now, step)
            for step, values in points
            for key, value in values.items()
        ]
        for start in range(0, len(metrics), _MOST_METRICS):
            client.log_batch(run_id, metrics[start : start + _MOST_METRICS], synchronous=True)

    def _with_client(self, run: Any) -> Any:
        return (sys.modules["mlflow"].MlflowClient(), run.info.run_id) if run else None


class TensorBoard(Destination):
    """Writes through the program's ``SummaryWriter``, or into a folder below TensorFlow's.

    A second file beside the program's would stop TensorBoard from following the first: see
    ``DirectoryWatcher`` in tensorboard/backend/event_processing/directory_watcher.py.
    """

    title, start = "TensorBoard", "write a scalar to TensorBoard"

    def __init__(self) -> None:
        self._files: dict[str, _EventFile] = {}

    def run_at_start(self) -> Any:
        modules = filter(None, map(sys.modules.get, SUMMARY_WRITERS))
        classes = tuple(module.SummaryWriter for module in modules)
        writers = [x for x in (gc.get_objects() if classes else ()) if issubclass(type(x), classes)]
        writers = [x for x in writers if getattr(x, "all_writers", None)]
        writers = [x for x in writers if not held_out_part(folder_of(x))]
        return writers[0] if len(writers) == 1 else None

    def after_end(self, run: Any) -> Any:
        # A closed writer would open a file again, and tensorboardX's may overwrite its first.
        return _EventFile(os.fspath(folder_of(run)))

    def write(self, run: Any, points: Sequence[Point], findings: Sequence[Finding]) -> None:
        writer = run
        if isinstance(run, str):
            writer = self._files.setdefault(run, _EventFile(os.path.join(run, PREFIX)))
        for step, values in points:
            for key, value in values.items():
                writer.add_scalar(key, value, step)
        for finding in findings:
            # Indented, Markdown shows it as it is.
            text = textwrap.indent(_text(finding), "    ")
            writer.add_text(f"{PREFIX}/finding/{finding.kind}", text, finding.step or 0)
        writer.flush()


class _EventFile:
    """An event file of our own, with the few methods of ``SummaryWriter`` that are needed."""

    def __init__(self, folder: str) -> None:
        # TensorBoard reads files in the order of their names, and this one comes last.
        name = f"events.out.tfevents.{int(time.time()) + 1}.{PREFIX}.{time.time_ns()}"
        self._folder, self._file = folder, os.path.join(folder, name)
        self._records: Any = None

    def add_scalar(self, tag: str, value: float, step: int) -> None:
        self._add(step, tag=tag, simple_value=value)

    def add_text(self, tag: str, text: str, step: int) -> None:
        tensor = {"dtype": "DT_STRING", "string_val": [text.encode()]}
        metadata = {"plugin_data": {"plugin_name": "text"}}
        self._add(step, tag=f"{tag}/text_summary", tensor=tensor, metadata=metadata)

    def flush(self) -> None:
        self._records.flush()

    def _add(self, step: int, **value: Any) -> None:
        if self._records is None:
            files = _tensorboard("compat").tf.io.gfile
            files.makedirs(self._folder)
            writers = _tensorboard("summary.writer.record_writer")
            self._records = writers.RecordWriter(files.GFile(self._file, "wb"))
        events = _tensorboard("compat.proto.event_pb2")
        event = events.Event(step=step, wall_time=time.time(), summary={"value": [value]})
        self._records.write(event.SerializeToString())


def _tensorboard(module: str) -> Any:
    return import_optional(f"tensorboard.{module}", "tensorboard", "TensorBoard's files")


def _text(finding: Finding) -> str:
    return str(finding)[:_LONGEST_TEXT]


DESTINATIONS = {"wandb": Wandb, "mlflow": Mlflow, "tensorboard": TensorBoard}
