"""Patches Dynamo, inductor and TorchScript, for as long as any recorder is open.

It never imports a compiler. Each patch waits until the user's program has done so.
While PyTorch scripts, traces or exports a model, our hooks are out of its tables and nothing is
recorded.
"""

import functools
import warnings
import weakref
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, ClassVar, cast

import torch
from torch import nn
from torch.fx import GraphModule

from layerscope._frameworks.patches import Undo, when_imported
from layerscope._frameworks.private_names import find
from layerscope._frameworks.torch.internals import LAYERS, hook_tables
from layerscope._record import lifetime
from layerscope._record.adapters import check_features
from layerscope._record.boundary import Guarded
from layerscope._record.recorder import Recorder
from layerscope._record.torch.compiled import fusion, internals, ops, signals
from layerscope._record.torch.compiled.internals import COMPILER, INDUCTOR, leave_uncompiled
from layerscope._record.torch.layers import LAYER_KINDS, CallState, ModuleHook

# Tracing the recorder's own code would compile it anew for each step.
leave_uncompiled(ModuleHook.__call__, traceable=True)
leave_uncompiled(Guarded.__call__)
for _name in ("log", "mark", "save", "snapshot", "pause", "resume", "step", "flush"):
    leave_uncompiled(getattr(Recorder, _name))

# Our hooks that every module in the process calls.
global_hooks: weakref.WeakSet[Callable[..., None]] = weakref.WeakSet()


class CompilerSupport:
    """Prepares the compilers for one recorder, and undoes that when it closes."""

    def __init__(self, shared: CallState) -> None:
        self._state, self._session = shared, shared.observer.session
        self._traced = ops.TracedHooks.hooks
        # The garbage collector clears this before it closes a recorder that nobody holds.
        self._weak_self = weakref.ref(self)
        self.follow_wants()
        # The compiler may be loaded while the recording is suspended.
        prepare = self._session.boundary.sibling().guard_weakly("compiled layers", self._prepare)
        self._release = _CompilerPatches.hold()
        self._stop_waiting = when_imported(COMPILER, prepare)

    def follow_wants(self) -> None:
        """Update the `TraceSettings` to the kinds that any coming step may record."""
        self._check_features()
        session, wants = self._session, self._state.wants
        kinds = {k for k in LAYER_KINDS if session.may_want(k) or k in session.options.snapshot}
        wants.tensors, wants.signals = bool(kinds), session.wants_signals
        wants.inputs = "input" in kinds or "input_grad" in kinds
        wants.input_gradients = "input_grad" in kinds
        wants.output_gradients = "activation_grad" in kinds

    def detach(self) -> None:
        """Give up this recorder's share in the patches, and drop the graphs that hold its hooks."""
        self._stop_waiting()
        self._release()
        self._check_features()
        # Graphs with our hooks would count towards the limit on recompiling. But the garbage
        # collector may have interrupted Dynamo to close the recorder, and the code must then stay.
        if self._state.is_compiled and self._weak_self():
            internals.forget_compiled_code()

    def _check_features(self) -> None:
        """Warn if this PyTorch lacks a private name that the program turns out to need."""
        if LAYERS.works:
            check_features(self._session, internals.CONVERTING)
        # Every optimizer loads the compiler, so only a traced hook is a reason to warn.
        if self._traced != ops.TracedHooks.hooks:
            self._traced = ops.TracedHooks.hooks
            if check_features(self._session, internals.GRAPHS):
                check_features(self._session, internals.FUSION)

    def _prepare(self) -> None:
        """Register our operations, once Dynamo has been imported."""
        if not (LAYERS.works and internals.GRAPHS.works):
            return
        ops.define()
        self._state.wants.can_trace = True
        # What was compiled so far, also for another model of the class, ignores new hooks.
        internals.forget_compiled_code()


class _CompilerPatches:
    """The process-wide patches, which all recorders share. They refer to no recorder."""

    holders: ClassVar[set[object]] = set()
    undo = ExitStack()

    @classmethod
    def hold(cls) -> Undo:
        """Apply the patches unless they are there, and return the function that releases them."""
        is_first, token = not cls.holders, object()
        cls.holders.add(token)
        if is_first:
            patch_converters(cls.undo)
            cls.undo.callback(when_imported(COMPILER, functools.partial(_patch_dynamo, cls.undo)))
            cls.undo.callback(when_imported(INDUCTOR, functools.partial(_patch_inductor, cls.undo)))
        return functools.partial(cls._release, token)

    @classmethod
    def _release(cls, token: object) -> None:
        cls.holders.discard(token)
        if not cls.holders:
            cls.undo.close()


def _patch_dynamo(undo: ExitStack) -> None:
    torch.compiler.assume_constant_result(ops.note_traced)
    if find(internals.HAS_HOOKS):
        internals.patch(internals.HAS_HOOKS, _ignoring_our_hooks, undo)
    if internals.GRAPHS.works:
        internals.patch(internals.COMPILE_FRAME, internals.adjusted_settings(), undo)
        internals.patch(internals.HAND_OVER, signals.with_readings, undo)
        internals.patch(internals.TRACE_GRAPH, _with_our_graph_passes, undo)


def _patch_inductor(undo: ExitStack) -> None:
    if internals.FUSION.works:
        internals.patch(internals.REWRITE_GRAPH, fusion.as_if_unrecorded, undo)


def _with_our_graph_passes(capture: Callable[..., GraphModule]) -> Callable[..., GraphModule]:
    """Wrap AOTAutograd's tracing, so that each new graph's operations of ours are adjusted."""

    @functools.wraps(capture)
    def patched(*args: Any, **kwargs: Any) -> GraphModule:
        module = capture(*args, **kwargs)
        ops.note_incoming(module.graph)
        fusion.release_unused_draws(module.graph)
        return module

    return patched


def _ignoring_our_hooks(has_hooks: Callable[..., bool]) -> Callable[..., bool]:
    """Wrap Dynamo's `nnmodule_has_hooks`, so that it overlooks our hooks.

    Between graphs, Dynamo compiles a built-in layer only if it has hooks
    (torch/_dynamo/trace_rules.py). A compiled ``nn.Dropout`` draws other masks than an eager one.
    """

    @functools.wraps(has_hooks)
    def patched(module: nn.Module, *args: Any, **kwargs: Any) -> bool:
        if not args and kwargs == {"check_forward_hooks": True}:
            hooks = [hook for table in hook_tables(module) for hook in table.values()]
            if all(isinstance(hook, ModuleHook) for hook in hooks):
                return False
        return has_hooks(module, *args, **kwargs)

    return patched


def admit_global_hooks(hooks: Iterable[Callable[..., None]], undo: ExitStack) -> None:
    """Let our global module hooks run between graphs, without PyTorch's warning about them.

    They must do nothing while Dynamo traces them.
    """
    for hook in hooks:
        leave_uncompiled(hook, traceable=True)
        global_hooks.add(hook)
    undo.callback(_CompilerPatches.hold())
    warnings.filterwarnings(
        "ignore", r"Using `torch.compile\(module\)` when there are global hooks"
    )
    undo.callback(_remove_filter, warnings.filters[0])


def _remove_filter(entry: Any) -> None:
    with suppress(ValueError):
        cast(list[Any], warnings.filters).remove(entry)


def patch_converters(undo: ExitStack) -> None:
    """Wrap each of PyTorch's converting functions, once its module has been imported."""
    for module, names in internals.CONVERTERS.items():
        undo.callback(when_imported(module, functools.partial(_patch, module, names, undo)))


def _patch(module: str, names: tuple[str, ...], undo: ExitStack) -> None:
    for path in names:
        with internals.CONVERTING.attempt():
            internals.patch(f"{module}:{path}", _unwatched, undo)


def _unwatched(convert: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a converting function so that it runs with our hooks off and recording suspended."""

    @functools.wraps(convert)
    def patched(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as restore:
            # The compiler traces its own graphs in the middle of a training step.
            if not torch.compiler.is_compiling():
                restore.enter_context(lifetime.suspended())
                models = [each for each in (*args, *kwargs.values()) if isinstance(each, nn.Module)]
                for module in (module for model in models for module in model.modules()):
                    for table in hook_tables(module):
                        _set_aside(table, restore)
                _set_aside(internals.global_hook_table(), restore)
            return convert(*args, **kwargs)

    internals.leave_alone_uncompiled(patched)
    return patched


def _set_aside(table: dict[int, Any], restore: ExitStack) -> None:
    """Take our hooks out of a hook table until ``restore`` is closed."""
    order = list(table)
    ours = {
        key: table.pop(key)
        for key in order
        if isinstance(table[key], ModuleHook) or any(table[key] is hook for hook in global_hooks)
    }
    if ours:
        restore.callback(_put_back, table, ours, order)


def _put_back(table: dict[int, Any], ours: dict[int, Any], order: list[int]) -> None:
    """Return our hooks to their old places in a table, since hooks run in the table's order.

    Other hooks may have come or gone meanwhile, as a lazy layer's does.
    """
    hooks = {**table, **ours}
    table.clear()
    table.update({key: hooks[key] for key in (*order, *hooks) if key in hooks})
