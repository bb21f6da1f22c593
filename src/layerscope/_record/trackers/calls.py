"""Intercepts a program's calls of TensorBoard, W&B and MLflow, whenever it imports them.

Methods are patched on their classes, so it does not matter how the program has imported them.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from functools import partial
from traceback import walk_stack
from typing import Any, NamedTuple

from layerscope._frameworks import private_names
from layerscope._frameworks.patches import Patches, call_before, when_imported
from layerscope._record.boundary import ErrorBoundary
from layerscope._util.loss_names import is_validation

FORWARDING_THREAD = "layerscope-forward"
# What these threads log is ours, or MLflow's own samples and copies.
_OTHERS_THREADS = (FORWARDING_THREAD, "SystemMetricsMonitor", "Mlflow")
SUMMARY_WRITERS = ("torch.utils.tensorboard.writer", "tensorboardX.writer")
_WANDB = "wandb.sdk.wandb_run"
# `wandb.log` is bound by `wandb.init`, which may have run already, so `Run.log` is no place to
# listen. Leaving a `with` block does not call `Run.finish`.
_WANDB_CALLS = private_names.Feature(
    "wandb", "the calls of W&B", f"{_WANDB}:Run._log", f"{_WANDB}:Run._finish"
)
# A disabled run's `log` does nothing but update its summary, which is of a class from here.
_WANDB_DISABLED = "wandb.sdk.lib.disabled"
_TF_STATE = "tensorflow.python.ops.summary_ops_v2:_summary_state"
_MOST_DEPTH = 8


class Call(NamedTuple):
    """One call of a tracker.

    Attributes:
        tracker: "wandb", "mlflow" or "tensorboard".
        run: What it addresses, if that is known: W&B's run, MLflow's client and run id, a
            ``SummaryWriter``, or a folder of TensorFlow's event files.
        values: What it logs, by name. They need not be numbers.
        ends: Whether it ends the run.
    """

    tracker: str
    run: Any
    values: Mapping[str, Any] = {}
    ends: bool = False


def on_import(
    module: str, patch: Callable[[Any], object], boundary: ErrorBoundary, undo: ExitStack
) -> None:
    """Give a module to ``patch`` as soon as the program has imported it."""
    action = boundary.guard(f"the calls of {module}", lambda: patch(sys.modules[module]))
    undo.callback(when_imported(module, action))


class TrackerCalls:
    """The patches that report each `Call` before it is made. Closing ``undo`` removes them."""

    def __init__(
        self, on_call: Callable[[Call], object], boundary: ErrorBoundary, undo: ExitStack
    ) -> None:
        self._on_call, self._boundary, self._undo = on_call, boundary, undo
        self._process = os.getpid()
        for module in SUMMARY_WRITERS:
            on_import(module, self._patch_summary_writer, boundary, undo)
        # A writer of TensorFlow's does not remember its folder.
        self._folders: weakref.WeakKeyDictionary[Any, str] = weakref.WeakKeyDictionary()
        self._summaries: list[Any] = []
        on_import("tensorflow", lambda tf: self._patch_tf_summary(tf.summary), boundary, undo)
        # To import it by name, as Keras does, makes a second module that replaces the first.
        on_import("tensorflow.summary", self._patch_tf_summary, boundary, undo)
        for package in ("keras", "tf_keras"):
            on_import(package, self._patch_keras, boundary, undo)
        on_import(_WANDB, self._patch_wandb, boundary, undo)
        on_import(_WANDB_DISABLED, self._patch_disabled_wandb, boundary, undo)
        on_import("mlflow.tracking.client", self._patch_mlflow, boundary, undo)

    def _listen(self, owner: Any, method: str, read: Callable[..., Call]) -> None:
        """Report the calls of a method. ``read`` takes the same arguments."""

        def report(args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
            is_others = threading.current_thread().name.startswith(_OTHERS_THREADS)
            if not is_others and os.getpid() == self._process:
                self._on_call(read(*args, **kwargs))

        guarded = self._boundary.guard("a tracker's scalars", report)
        self._undo.callback(call_before(owner, method, lambda *args, **kw: guarded(args, kw)))

    def _patch_summary_writer(self, module: Any) -> None:
        def several(writer: Any, main_tag: str, tag_scalar_dict: Any, *_: Any, **__: Any) -> Call:
            values = dict(_flattened({main_tag: tag_scalar_dict}))
            return _to_folder(writer, folder_of(writer), values)

        def one(writer: Any, tag: str, scalar_value: Any, *_: Any, **__: Any) -> Call:
            return _to_folder(writer, folder_of(writer), {tag: scalar_value})

        self._listen(module.SummaryWriter, "add_scalar", one)
        self._listen(module.SummaryWriter, "add_scalars", several)
        self._listen(module.SummaryWriter, "close", partial(Call, "tensorboard", ends=True))

    def _patch_tf_summary(self, summary: Any) -> None:
        if summary in self._summaries:
            return
        self._summaries.append(summary)
        tf, folders, state = sys.modules["tensorflow"], self._folders, private_names.find(_TF_STATE)

        def create(original: Any, logdir: Any, *args: Any, **kwargs: Any) -> Any:
            writer = original(logdir, *args, **kwargs)
            if isinstance(logdir, str | os.PathLike):
                folders[writer] = os.fspath(logdir)
            return writer

        def scalar(name: str, data: Any, *_: Any, **__: Any) -> Call:
            writer = getattr(state, "writer", None)
            folder = None if writer is None else folders.get(writer)
            # In a graph, this runs once for all the steps.
            return _to_folder(folder, folder or "", {name: data} if tf.executing_eagerly() else {})

        self._undo.callback((patches := Patches()).undo)
        patches.wrap(summary, "create_file_writer", create)
        self._listen(summary, "scalar", scalar)

    def _patch_keras(self, keras: Any) -> None:
        def begin(callback: Any, *_: Any, **__: Any) -> Call:
            return Call("tensorboard", os.fspath(callback.log_dir))

        self._listen(keras.callbacks.TensorBoard, "on_epoch_begin", begin)

    def _patch_wandb(self, module: Any) -> None:
        def log(run: Any, data: Any, *_: Any, **__: Any) -> Call:
            return Call("wandb", run, dict(_flattened(data)) if isinstance(data, Mapping) else {})

        _WANDB_CALLS.require()
        self._listen(module.Run, "_log", log)
        self._listen(module.Run, "_finish", lambda run, *_, **__: Call("wandb", run, ends=True))

    def _patch_disabled_wandb(self, module: Any) -> None:
        def update(_summary: Any, data: Any = None, /, *_: Any, **__: Any) -> Call:
            frames = walk_stack(sys._getframe(1))
            homes = (str(frame.f_globals.get("__name__")) for frame, _ in frames)
            # What the program itself puts into the summary is not logged.
            caller = next(home for home in homes if not home.startswith("layerscope."))
            is_logged = caller.startswith("wandb.") and isinstance(data, Mapping)
            return Call("wandb", None, dict(_flattened(data)) if is_logged else {})

        if summary := private_names.find(f"{module.__name__}:SummaryDisabled"):
            self._listen(summary, "update", update)

    def _patch_mlflow(self, module: Any) -> None:
        def one(client: Any, run_id: str, key: str, value: Any, *_: Any, **__: Any) -> Call:
            return Call("mlflow", (client, run_id), {key: value})

        def batch(client: Any, run_id: str, metrics: Any = (), *_: Any, **__: Any) -> Call:
            # To read an iterator would leave it empty for MLflow.
            listed = metrics if isinstance(metrics, list | tuple) else ()
            return Call("mlflow", (client, run_id), {each.key: each.value for each in listed})

        def end(client: Any, run_id: str, *_: Any, **__: Any) -> Call:
            return Call("mlflow", (client, run_id), ends=True)

        self._listen(module.MlflowClient, "log_metric", one)
        self._listen(module.MlflowClient, "log_batch", batch)
        self._listen(module.MlflowClient, "set_terminated", end)


def folder_of(writer: Any) -> Any:
    """Return the folder of PyTorch's or tensorboardX's ``SummaryWriter``."""
    return getattr(writer, "log_dir", None) or getattr(writer, "logdir", "")


def held_out_part(folder: Any) -> str | None:
    """Return the last part of a folder's path, if that is just a word such as "validation"."""
    last = os.path.basename(os.path.normpath(folder))
    return last if last.isalpha() and is_validation(last.lower()) else None


def _to_folder(run: Any, folder: Any, values: dict[str, Any]) -> Call:
    """Return a call of TensorBoard, where the folder may be all that tells two losses apart."""
    if part := held_out_part(folder):
        named = {k if is_validation(str(k)) else f"{part}/{k}": v for k, v in values.items()}
        return Call("tensorboard", None, named)
    return Call("tensorboard", run, values)


def _flattened(values: Mapping[Any, Any], depth: int = 0) -> Iterator[tuple[str, Any]]:
    """Yield the leaves of nested dicts, under their keys joined by slashes."""
    for key, value in values.items():
        if not isinstance(value, Mapping):
            yield str(key), value
        # W&B marks the dict of an image or a histogram with "_type".
        elif depth < _MOST_DEPTH and "_type" not in value:
            yield from ((f"{key}/{name}", leaf) for name, leaf in _flattened(value, depth + 1))
