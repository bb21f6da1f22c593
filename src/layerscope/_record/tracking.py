"""Records code that does not call ``watch``, for ``@track`` and ``layerscope run``.

As soon as the code has imported PyTorch or Keras, that framework's `discovery.py` is installed. It
finds the models, and asks `Tracking` to start a run for them.
"""

import functools
import importlib
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from types import FrameType
from typing import Any

from layerscope._errors import LayerscopeError, NonFiniteError, UnsupportedError
from layerscope._frameworks.patches import when_imported
from layerscope._record import lifetime, startup
from layerscope._record.adapters import Adapter
from layerscope._record.boundary import ErrorBoundary
from layerscope._record.ending import ending_after
from layerscope._record.hparams.arguments import listen_to_argparse
from layerscope._record.journal import Journal
from layerscope._record.options import Options
from layerscope._record.session import Session
from layerscope._record.trackers.mirror import ScalarMirror

NOTHING_FOUND = (
    "layerscope found nothing to record: no PyTorch module was trained in this process, and no "
    "Keras model was given to fit or train_on_batch. For other loops, use layerscope.watch."
)

# The tracked calls in progress, outermost first. Only the innermost looks for models.
_running: list["Tracking"] = []


class Tracking:
    """The recording of one call of a tracked function, or of one script. It may start many runs.

    Attributes:
        frame: The frame that called the user's code. Frames outside it are no part of the training.
        paths: The runs that it has started.
        all_paths: Those runs, and the ones that the code recorded by itself, as an ordered set.
        stop_reason: Once `stop` has run, why ``stop_on`` ended a training, if it did.
        refusal: The error that was raised into the code, if an option did not fit the model found.
        boundary: The error boundary around the search for models.
    """

    def __init__(self, options: Options, on_run: Callable[[str], object] = str) -> None:
        self.frame: FrameType | None = None
        self.paths: list[str] = []
        self.all_paths: dict[str, None] = {}
        self.stop_reason: str | None = None
        self.refusal: LayerscopeError | None = None
        self.boundary = ErrorBoundary(
            Journal(), lambda: self._sessions[-1].step if self._sessions else 0
        )
        self._options, self._on_run = startup.resolve_path(options), on_run
        self._sessions: list[Session] = []
        # After `abandon`, the options with which the next run takes that one's place.
        self._vacant: Options | None = None
        self._process, self._home = os.getpid(), os.getcwd()
        self._undo = ExitStack()
        self._mirror = ScalarMirror()

    def start(self, frame: FrameType | None) -> None:
        """Begin looking for models in the code that ``frame`` is about to call."""
        self.frame = frame
        _running.append(self)
        self._undo.callback(_running.remove, self)
        lifetime.listeners.append(self._note_run)
        self._undo.callback(lifetime.listeners.remove, self._note_run)
        if self._options.hparams is not False:
            listen_to_argparse(self.boundary, self._undo)
        self._mirror.listen(self.guard, self.boundary, self._undo)
        for framework in ("torch", "keras", "tf_keras"):
            action = self.boundary.guard(f"{framework} models", self._discover)
            self._undo.callback(when_imported(framework, functools.partial(action, framework)))

    def stop(self, error: BaseException | None) -> None:
        """Undo every patch and close the runs, given the code's exception if it raised one."""
        self._undo.close()
        self.frame = None
        sessions, self._sessions = self._sessions, []
        with ExitStack() as closing:
            for session in sessions:
                if session.stopper.has_stopped:
                    self.stop_reason = session.stopper.reason()
                closing.callback(lifetime.close, session, ending_after(error))

    def say_where(self) -> None:
        """Print the path of each run on stderr."""
        for path in self.all_paths:
            whose = "the run" if path in self.paths else "the code has its own recorder, whose run"
            print(f"layerscope: {whose} is at {path}", file=sys.stderr)

    def guard(self, function: Callable[..., object]) -> Callable[..., None]:
        """Wrap a listener of the search for models, so that its failures do not reach the code.

        The exception is an option that does not fit the first model found, such as a pattern that
        matches no layer. The listener does nothing in a forked child, under a nested `Tracking`,
        or in one of layerscope's own trial runs, such as a probe.
        """

        def attempt(args: tuple[Any, ...], kwargs: dict[str, Any]) -> LayerscopeError | None:
            try:
                function(*args, **kwargs)
            except LayerscopeError as error:
                if self.paths or isinstance(error, NonFiniteError):
                    raise
                return error
            return None

        guarded = self.boundary.guard("a model", attempt)

        def listener(*args: Any, **kwargs: Any) -> None:
            active = _running[-1:] == [self] and os.getpid() == self._process
            is_trial = threading.get_ident() in lifetime.suspending
            if active and not is_trial and (refusal := guarded(args, kwargs)):
                self.refusal = refusal
                raise refusal

        return listener

    def is_taken(self, layers: Iterable[object]) -> bool:
        """Tell whether the user's own recorder watches any of these layers, and note its path."""
        others = [x for x in lifetime.watchers_of(layers) if x not in self._sessions]
        for session in others:
            self._note_run(session)
        return bool(others)

    def begin(
        self, make_adapter: Callable[[Options], Adapter], start_step: int | None = None
    ) -> Session:
        """Start a run for models that were found. ``start_step`` is a resumed trainer's count."""
        options, self._vacant = self._vacant, None
        afresh = options is not None and not self._options.resume
        if options is None:
            options = startup.for_next_run(self._options) if self.paths else self._options
        if start_step and self._options.start_step is None:
            options = startup.for_resuming(options, options.path, start_step)
        session = startup.start_session(
            make_adapter(options), options, afresh=afresh, home=self._home
        )
        if self._options.path is None:
            self._options = self._options.model_copy(update={"path": session.writer.path})
        self._sessions = [
            *(s for s in self._sessions if s.is_open or s.stopper.has_stopped),
            session,
        ]
        if session.writer.path not in self.paths:
            self.paths.append(session.writer.path)
        self._mirror.follow(session)
        self._on_run(session.writer.path)
        return session

    def abandon(self, session: Session) -> None:
        """Close a run that holds no training, so that the next one takes its path."""
        lifetime.close(session)
        writer = session.writer
        self._vacant = startup.for_resuming(self._options, writer.path, writer.start_step)

    def _note_run(self, session: Session) -> None:
        self.all_paths[session.writer.path] = None

    def _discover(self, framework: str) -> None:
        folder = framework.removeprefix("tf_")
        home = importlib.import_module(f"layerscope._record.{folder}.discovery")
        home.discover(self, self._undo, *[framework] * (folder == "keras"))


def decorate(function: Any, options: Options) -> Any:
    """Return a wrapper that runs each call of a function under a new `Tracking`."""
    if not callable(function):
        raise UnsupportedError(
            f"track decorates a function, not {type(function).__name__}. Options are given by "
            "keyword, as in @track(path='runs/a')."
        )
    lazy = (inspect.isgeneratorfunction, inspect.iscoroutinefunction, inspect.isasyncgenfunction)
    if any(test(function) for test in lazy):
        raise UnsupportedError(
            "track cannot follow a generator or a coroutine. Decorate the function that runs it."
        )

    @functools.wraps(function)
    def tracked(*args: Any, **kwargs: Any) -> Any:
        again = attributes["path"] is not None and not options.resume
        tracking = Tracking(
            startup.for_next_run(options) if again else options,
            lambda path: attributes.update(path=path),
        )
        tracking.start(sys._getframe())
        try:
            result = function(*args, **kwargs)
        except BaseException as error:
            tracking.stop(error)
            raise
        else:
            tracking.stop(None)
            if not tracking.all_paths:
                tracking.boundary.warn("nothing found", NOTHING_FOUND)
        finally:
            if not options.quiet:
                tracking.say_where()
        return result

    attributes = vars(tracked)
    attributes["path"] = None
    return tracked
