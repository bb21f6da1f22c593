"""`assert_healthy`, which turns a run's findings into a failed test."""

import os
import sys
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from layerscope._api.run import Run, open_run, source_of
from layerscope._diagnose.gate import Gate
from layerscope._errors import UnhealthyError, UnsupportedError
from layerscope._store.reader import RunReader
from layerscope._views.findings import failure_text

if TYPE_CHECKING:
    from layerscope._record.recorder import Recorder


def assert_healthy(
    run: "Run | Recorder | str | os.PathLike[str]",
    *,
    ignore: str | Iterable[str] | None = None,
    fail_on: str | Iterable[str] = "warning",
) -> None:
    """Diagnose a run, and raise an ``AssertionError`` that lists its faults, if it has any.

    Whatever ``fail_on`` says, a run also fails if it has no steps (``no_steps``), did not reach its
    end (``crashed`` or ``interrupted``), or has lost data (``not_checked``). Only ``ignore`` lets
    those pass.

    Args:
        run: A `Run`, its folder or URL, or a `Recorder`. An open recorder is flushed, and goes on.
        ignore: The kinds of finding to leave out. What one of them may have caused still counts.
        fail_on: A severity, which stands for the worse ones too, or kinds, or a list of both. A
            kind counts at any severity, and also as the consequence of another finding.

    Raises:
        AssertionError: If the run fails. Its attribute ``findings`` lists the reasons.
        LayerscopeError: If there is no run at the path, or a kind is unknown.

    Examples:
        >>> layerscope.assert_healthy(example_run, ignore="input_bound")
        >>> layerscope.assert_healthy(example_run, fail_on=["error", "overfitting"])
    """
    __tracebackhide__ = True  # pytest then points at the caller's line.
    gate, reader = Gate.parse(fail_on, ignore), _reader_of(run)
    verdict = gate.judge(reader)
    if verdict.failures:
        error = UnhealthyError(failure_text(reader.path, verdict))
        error.findings = verdict.failures
        raise error


def _reader_of(run: Any) -> RunReader:
    if isinstance(run, Run | str | os.PathLike):
        return source_of(run if isinstance(run, Run) else open_run(run)).reader
    # That module is slow to load, and without it there is no recorder.
    recording = sys.modules.get("layerscope._record.recorder")
    if recording is None or not isinstance(run, recording.Recorder):
        raise UnsupportedError(
            f"assert_healthy takes a run, its path or a recorder, not {type(run).__name__}."
        )
    run.flush()
    return RunReader(run.path, recording.storage_options_of(run))
