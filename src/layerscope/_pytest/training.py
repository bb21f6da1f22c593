"""Records and judges the trainings of one test."""

from collections.abc import Iterable
from contextlib import ExitStack
from itertools import count
from pathlib import Path
from typing import Any

from layerscope._diagnose.coverage import coverage
from layerscope._diagnose.gate import Gate
from layerscope._record import lifetime, startup
from layerscope._record.options import Options
from layerscope._record.session import Session
from layerscope._record.tracking import Tracking
from layerscope._store.reader import RunReader
from layerscope._views.findings import failure_text

# A budget would make the recorded steps depend on the machine's speed.
_DEFAULTS = {"probe": True, "quiet": True, "budget": None, "incident_bytes": 0}
_NOTHING_TRAINED = (
    "healthy_training saw no training: no PyTorch or Keras model made a step with gradients in "
    "this test. For other loops, call layerscope.watch in the test."
)


class HealthyTraining:
    """The value of the fixture ``healthy_training``. It records from its creation until `stop`."""

    def __init__(self, folder: Path) -> None:
        self._vacant = (str(folder / f"run{number}") for number in count(1))
        self._fail_on: list[str] = ["warning"]
        self._ignore: list[str] = []
        self._sessions: list[Session] = []
        self._storage_options: dict[str, Any] = {}
        self._tracking = Tracking(Options(path=str(folder / "run")))
        self._undo = ExitStack()
        self._undo.callback(self._close_sessions)
        startup.overrides.append(self._options_for)
        self._undo.callback(startup.overrides.remove, self._options_for)
        lifetime.listeners.append(self._note)
        self._undo.callback(lifetime.listeners.remove, self._note)
        self._tracking.start(None)
        self._undo.callback(self._tracking.stop, None)

    @property
    def paths(self) -> list[str]:
        """The runs that the test has begun so far."""
        return list(self._storage_options)

    def ignore(self, *kinds: str | Iterable[str]) -> None:
        """Leave these kinds of finding out, as well as those of earlier calls."""
        self._choose(self._fail_on, self._ignore + _flat(kinds))

    def fail_on(self, *choices: str | Iterable[str]) -> None:
        """Fail on these severities and kinds, in place of all that is above "info"."""
        self._choose(_flat(choices), self._ignore)

    def stop(self) -> None:
        """Close the test's runs, and undo every patch."""
        self._undo.close()

    def faults(self) -> str:
        """Return why the test fails, or nothing if it passes."""
        readers = [RunReader(*each) for each in self._storage_options.items()]
        # A model that is only called, as to check a shape, begins a run too.
        found = self._tracking.paths
        wanted = [r for r in readers if r.path not in found or coverage(r).trained_steps]
        gate = Gate.parse(self._fail_on, self._ignore)
        verdicts = [(reader.path, gate.judge(reader)) for reader in wanted or readers[-1:]]
        texts = [failure_text(path, each) for path, each in verdicts if each.failures]
        return "\n\n".join(texts if wanted else [_NOTHING_TRAINED, *texts])

    def _choose(self, fail_on: list[str], ignore: list[str]) -> None:
        Gate.parse(fail_on, ignore)  # A misspelt kind is refused before the training.
        self._fail_on, self._ignore = fail_on, ignore

    def _options_for(self, given: Options) -> Options:
        """Return the options for any recording in the test. Those that it sets itself are kept."""
        changes = {k: v for k, v in _DEFAULTS.items() if k not in given.model_fields_set}
        return given.model_copy(update={**changes, "path": given.path or next(self._vacant)})

    def _note(self, session: Session) -> None:
        self._sessions.append(session)
        self._storage_options[session.writer.path] = session.options.storage_options

    def _close_sessions(self) -> None:
        with ExitStack() as closing:
            while self._sessions:
                closing.callback(lifetime.close, self._sessions.pop())


def _flat(items: Iterable[Any]) -> list[str]:
    """Return the arguments as one list, so that a list may be given in place of several."""
    lists = (x if isinstance(x, Iterable) and not isinstance(x, str) else [x] for x in items)
    return [word for each in lists for word in each]
