"""Runs a script or a module in this process, as ``python`` itself would."""

import atexit
import builtins
import importlib.util
import os
import pkgutil
import runpy
import sys
import threading
from importlib.machinery import SourceFileLoader
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING

import layerscope
from layerscope._cli.output import BAD_INPUT, FAULTS_FOUND, print_stderr
from layerscope._errors import NotFoundError, TrainingStoppedError

if TYPE_CHECKING:
    from layerscope._record.tracking import Tracking

_OUR_CODE = os.path.dirname(layerscope.__file__) + os.sep


class Script:
    """A Python file, folder or module with its arguments, to be run as ``__main__``."""

    def __init__(self, name: str, arguments: list[str], is_module: bool) -> None:
        self._name, self._arguments, self._is_module = name, arguments, is_module
        self._is_file = not is_module and pkgutil.get_importer(name) is None
        if is_module:
            home = os.getcwd()
        elif self._is_file:
            home = os.path.dirname(os.path.realpath(name))
        else:
            home = os.path.abspath(name)
        if not sys.flags.safe_path:
            self._search_path = [home, *sys.path[1:]]
        else:
            self._search_path = sys.path[:] if is_module or self._is_file else [home, *sys.path]
        self._check_exists()

    def run(self) -> None:
        main = sys.modules["__main__"] = ModuleType("__main__")
        vars(main).update(__builtins__=builtins, __annotations__={})
        sys.argv = ["-m" if self._is_module else self._name, *self._arguments]
        sys.path[:] = self._search_path
        if not self._is_file:
            # The interpreter's own way. The public functions put `__main__` back too early.
            name = self._name if self._is_module else "__main__"
            runpy._run_module_as_main(name, self._is_module)  # type: ignore[attr-defined]
            return
        file = os.path.join(os.getcwd(), self._name)
        loader = SourceFileLoader("__main__", file)
        vars(main).update(__file__=file, __cached__=None, __loader__=loader)
        exec(compile(loader.get_data(file), file, "exec", dont_inherit=True), vars(main))

    def _check_exists(self) -> None:
        if not self._is_module:
            if not os.path.exists(self._name):
                raise NotFoundError(f"There is no script {self._name!r}. For a module, use -m.")
            return
        package = self._name.partition(".")[0]
        usual, sys.path = sys.path, self._search_path
        try:
            if not (package and importlib.util.find_spec(package)):
                raise NotFoundError(f"There is no module {self._name!r}. For a file, leave out -m.")
        finally:
            sys.path = usual


class Launch(BaseException):
    """An exception that carries a script out of Typer, so that `main` can run it.

    Inside Typer, the script's own exceptions and Ctrl-C would be handled as the command's.
    """

    def __init__(self, script: Script, tracking: "Tracking") -> None:
        self._script, self._tracking = script, tracking

    def run(self) -> None:
        """Run the script while recording it, and let its exception or exit status through."""
        tracking = self._tracking
        atexit.register(self._finish, os.getpid())
        tracking.start(sys._getframe())
        try:
            self._script.run()
        except BaseException as error:
            tracking.stop(error)
            if error is tracking.refusal:
                print_stderr(f"error: {error}")
                raise SystemExit(BAD_INPUT) from None
            is_clean_exit = isinstance(error, SystemExit) and not error.code
            if is_clean_exit or isinstance(error, TrainingStoppedError):
                self._fail_if_stopped()
            hide_our_frames()
            raise
        # Python waits for the script's other threads, and one of them may be the training.
        if all(t.daemon or t is threading.current_thread() for t in threading.enumerate()):
            tracking.stop(None)
            self._fail_if_stopped()

    def _fail_if_stopped(self) -> None:
        """Exit with an error if ``stop_on`` ended a training, however the script took that."""
        if reason := self._tracking.stop_reason:
            print_stderr(f"layerscope: {reason}")
            raise SystemExit(FAULTS_FOUND) from None

    def _finish(self, process: int) -> None:
        """At exit, close the recordings and say where they are, or that no model was found."""
        from layerscope._record.tracking import NOTHING_FOUND

        tracking = self._tracking
        if os.getpid() == process:
            tracking.stop(None)
            tracking.say_where()
            if not (tracking.all_paths or tracking.refusal):
                print_stderr(NOTHING_FOUND)


def hide_our_frames() -> None:
    """Install an exception hook that prints the script's traceback without layerscope's frames.

    The exception itself is left to the interpreter, which alone can exit as it does after Ctrl-C.
    """
    show = sys.excepthook

    def show_without_them(
        kind: type[BaseException], error: BaseException, traceback: TracebackType | None
    ) -> None:
        sys.excepthook = show
        while traceback and traceback.tb_frame.f_code is not Script.run.__code__:
            traceback = traceback.tb_next
        error.__traceback__ = traceback
        pending, seen = [error], set()
        while pending:
            link = pending.pop()
            seen.add(id(link))
            link.__traceback__ = _without_ours(link.__traceback__)
            pending += [x for x in (link.__cause__, link.__context__) if x and id(x) not in seen]
        show(kind, error, error.__traceback__)

    sys.excepthook = show_without_them


def _without_ours(traceback: TracebackType | None) -> TracebackType | None:
    entries = []
    while traceback:
        if not traceback.tb_frame.f_code.co_filename.startswith(_OUR_CODE):
            entries.append(traceback)
        traceback = traceback.tb_next
    for entry in reversed(entries):
        traceback = TracebackType(traceback, entry.tb_frame, entry.tb_lasti, entry.tb_lineno)
    return traceback
