"""`SignalRecords`, which finds a PyTorch model's attention and routers, and records signals."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from layerscope._frameworks.patches import without_listeners
from layerscope._frameworks.torch import internals, readings
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.memory import PLAIN, is_dense
from layerscope._frameworks.torch.readings import Reading
from layerscope._frameworks.torch.sharding import is_dtensor
from layerscope._record.torch.distributed.observer import RankObserver
from layerscope._record.torch.function_mode import MODES, ReportingMode, may_fuse, would_fuse
from layerscope._record.torch.layers import CallState, LayerProbe
from layerscope._record.torch.optimizers import OptimizerProbe
from layerscope._record.torch.registry import HookRegistry
from layerscope._record.torch.signals import attention, logits, routers
from layerscope._record.torch.signals.adam import record_adam
from layerscope._stats import signals as names

# Between two searches of the whole model lie at most this many recorded steps.
_LONGEST_WAIT = 256
# Every signal is measured in each of this many first steps. After them, attention that is too large
# to measure whole is measured once in `names.STRIDE` steps, since each layer costs most of a
# millisecond and its signals move slowly.
_FIRST_STEPS = 8
# A model with no attention and more parameter tensors than this gets `adam_rms` only once in
# `names.STRIDE // 2` steps, since each tensor has a fixed cost.
_FEW_PARAMETERS = 32


class _SignalMode(ReportingMode):
    """Reports only the functions that attention and routing are made of."""

    def __init__(self, listener: Callable[..., object], report: Callable[..., object]) -> None:
        super().__init__(listener)
        self.matcher = readings.Matcher()
        self._multi_head = readings.reporting_multi_head(report)

    def __torch_function__(
        self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name not in readings.WATCHED:
            return without_listeners(func)(*args, **(kwargs or {}))
        if not self.matcher.wants(name):
            return func(*args, **(kwargs or {}))
        is_plain = all(kind in PLAIN for kind in types)
        if name == readings.MULTI_HEAD and is_plain and not is_dynamo_compiling():
            return self._multi_head(*args, **(kwargs or {}))
        return super().__torch_function__(func, types, args, kwargs)


class SignalRecords:
    """Records the signals of the calls that train, in the steps that get statistics.

    A function mode slows every call down. So it covers the whole model only now and then, to find
    which kinds of layer attend or route, and otherwise only those layers.

    Attributes:
        is_searching: Whether the whole model is covered in this step.
    """

    def __init__(self, state: CallState, registry: HookRegistry, undo: ExitStack) -> None:
        self._state, self._registry, self._observer = state, registry, state.observer
        self._session = session = state.observer.session
        guard = session.boundary.guard_weakly
        self.report = guard("signals", self._report)
        self._mode = _SignalMode(guard("signals", self._see), self.report)
        # The step of the training call in progress, and the layer that turned the mode on.
        self._step: int | None = None
        self._opener: LayerProbe | None = None
        self._recorded = self._next_search = 0
        self.is_searching = self._is_large = False
        # The types of layer in which signals were found, and the layers with no such one inside.
        self._kinds: set[type] = set()
        self._innermost: set[LayerProbe | None] = set()
        # The layers whose attention has been measured, or that are listed as unobserved.
        self._measured: set[str] = set()
        self._routers: dict[tuple[LayerProbe, int], bool] = {}
        self._structure: object = None
        self._vocabularies: set[int] = set()
        self.on_call = guard("signals", self._on_call)
        self.on_output = guard("signals", self._on_output)
        self.after_update = guard("signals", self._after_update)
        self.enter, self.leave = guard("signals", self._enter), guard("signals", self._leave)
        self.take = guard("signals", self._take)
        if session.wants_signals:
            state.signals = self
        undo.callback(self._close)

    def abandon_call(self) -> None:
        """Forget the latest outermost call, which Ctrl-C may have left with the mode on."""
        self._step = None
        if self._opener is not None:
            self._leave(self._opener)

    def _on_call(self) -> None:
        """Note that an outermost call begins, and that it trains."""
        plan = self._session.plan
        if not plan.recorded or self._state.signals is None:
            return
        if self._is_large and not self._is_due(names.STRIDE):
            return
        self._step = plan.step
        if self._structure is not self._registry.structure:
            self._follow_structure()
        self.is_searching = self._recorded >= self._next_search

    def _is_due(self, stride: int) -> bool:
        """Tell whether this step is among the first, or about one in ``stride`` of all steps."""
        session = self._session
        return self._recorded < _FIRST_STEPS or session.step % stride < session.stride

    def _follow_structure(self) -> None:
        structure = self._structure = self._registry.structure
        modules = [layer.module for layer in structure.layers.values()]
        self._vocabularies = {m.num_embeddings for m in modules if isinstance(m, nn.Embedding)}
        self._mode.keeps_fusion = any(map(may_fuse, modules))
        self._next_search, self._routers = 0, {}
        self._mark_layers()

    def _mark_layers(self) -> None:
        self._innermost.clear()
        for probe in self._registry.layers.values():
            if type(probe.layer.module) in self._kinds:
                probe.add_signal_hooks()
                if sum(type(inner) in self._kinds for inner in probe.layer.module.modules()) == 1:
                    self._innermost.add(probe)

    def _enter(self, probe: LayerProbe) -> None:
        """Turn the mode on as a layer's call begins, unless it is on or the layer is compiled."""
        mode, state = self._mode, self._state
        if self._step is None or mode.is_on or state.in_graph or state.recomputing:
            return
        mode.met_compiled = False
        if MODES.works and not would_fuse(probe.layer.module) and mode.turn_on():
            self._opener = probe
            state.report_ends(self.leave)

    def _leave(self, probe: LayerProbe) -> None:
        if probe is self._opener:
            self._mode.turn_off()
            self._opener = None
            self._state.report_ends(None)
            self._mode.matcher.reset()

    def _see(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        # An attention layer in eval mode is reported as a whole, by the name "forward".
        if func.__name__ not in readings.WATCHED or internals.in_function_transform():
            return
        if reading := self._mode.matcher.see(func.__name__, args, kwargs, result):
            self._report(reading, result)

    def _report(self, reading: Reading, result: Any) -> None:
        """Take a reading for the innermost layer whose call is running."""
        if (opener := self._opener) in self._innermost and opener and not self.is_searching:
            self._take(opener, reading, result)
            return
        layers = self._registry.structure.layers
        modules = (m for m in internals.running_modules() if not isinstance(m, nn.Softmax))
        module = next((m for m in modules if id(m) in layers), None)
        if (probe := self._registry.layers.get(id(module))) and self._take(probe, reading, result):
            self._kinds.add(type(module))

    def _take(self, probe: LayerProbe, reading: Reading, result: Any = None) -> bool:
        """Measure a reading, and tell whether it was attention or routing after all."""
        step, is_routing = self._step, reading.form == readings.ROUTING
        if step is None or self._state.recomputing or not probe.chosen:
            return False
        if is_routing and not self._is_router(probe, routers.expert_count(reading)):
            return False
        if reading.settings.get("masked"):
            self.list_unobserved(probe, "its router picks among masked scores in several rounds")
            return False
        tensors = reading.tensors.values()
        if not all(type(t) in PLAIN and is_dense(t) and not t.is_meta for t in tensors):
            self.list_unobserved(probe, "its tensors are nested, sharded or of a subclass")
            return False
        device = next(iter(tensors)).device
        if _is_capturing(device) or not all(t.numel() for t in tensors):
            return True
        add = partial(self._session.journal.signals.add, step)
        if not is_routing:
            return self._take_attention(probe, reading, result, add)
        with _unobtrusive(device):
            figures, tokens = routers.measure_router(reading)
            write = partial(_write_router, add, probe.layer.path, tokens)
            self._observer.device.when_arrived(write, figures)
        return True

    def _take_attention(
        self, probe: LayerProbe, reading: Reading, result: Any, add: Callable[..., None]
    ) -> bool:
        if (part := self._part_of_heads(probe)) is None:
            self.list_unobserved(probe, "its heads are split between ranks by hand")
            return False
        if is_shifted := reading.settings.get("shifted", False):
            self.list_unobserved(probe, "the largest logit is subtracted in place")
        self._is_large = self._is_large or attention.is_large(reading)
        write = partial(_write_attention, add, probe.layer.path, part, is_shifted)
        device, first = self._observer.device, next(iter(reading.tensors.values()))
        if not device.holds(first) and (plain := attention.measure_plain(reading, result)):
            write(*plain)
        else:
            with _unobtrusive(first.device):
                figures, spread, queries = attention.measure_rows(
                    reading, probe.layer.module, result
                )
                device.when_arrived(
                    lambda rows: write(attention.head_figures(rows, spread), queries), figures
                )
        self._measured.add(probe.layer.path)
        return True

    def list_unobserved(self, probe: LayerProbe, reason: str) -> None:
        what = f"some signals of {probe.layer.path!r}"
        self._measured.add(probe.layer.path)
        self._session.journal.unobserved(self._session.step, what, reason)

    def _is_router(self, probe: LayerProbe, experts: int) -> bool:
        if (probe, experts) not in self._routers:
            module = probe.layer.module
            parents = [m for m in probe.layer.root.modules() if module in m.children()]
            self._routers[probe, experts] = routers.is_router(
                [module, *parents], experts, self._has_run
            )
        return self._routers[probe, experts]

    def _has_run(self, module: nn.Module) -> bool:
        probe = self._registry.layers.get(id(module))
        return probe is not None and probe.latest_step == self._step

    def _part_of_heads(self, probe: LayerProbe) -> int | None:
        """Return which share of a layer's heads this rank has, or None if that is unknown."""
        if not isinstance(self._observer, RankObserver):
            return 0
        layout = self._observer.layout
        if layout.split_by_hand:
            return None
        # FSDP has gathered its weights by now, so those that are still split are tensor-parallel.
        weights = probe.layer.module.parameters() if layout.model.parts > 1 else ()
        is_split = any(is_dtensor(w) and any(p.is_shard() for p in w.placements) for w in weights)  # type: ignore[attr-defined]
        return layout.model.part if is_split else 0

    def _on_output(self, probe: LayerProbe, output: Any) -> None:
        """Measure the logits as an outermost call ends."""
        step, self._step = self._step, None
        if step is None:
            return
        if self.is_searching:
            self._mark_layers()
        found = logits.find_logits(output, self._vocabularies) if probe.chosen else None
        if found is None or type(found) is not Tensor or not (is_dense(found) and found.numel()):
            return
        if not (found.is_meta or _is_capturing(found.device)):
            with _unobtrusive(found.device):
                value, rows = logits.measure_log_z(found)
                add = self._session.journal.signals.add
                write = partial(add, step, names.LOG_Z, probe.layer.path, weight=rows)
                self._observer.device.when_arrived(write, value)

    def _after_update(self, optimizer: OptimizerProbe) -> None:
        session = self._session
        if not (session.plan.recorded and session.wants_signals) or optimizer.skipped:
            return
        is_worth_it = self._measured or len(optimizer.parameters) <= _FEW_PARAMETERS
        if is_worth_it or self._is_due(names.STRIDE // 2):
            record_adam(optimizer, self._observer)

    def complete_step(self) -> None:
        if self.is_searching:
            self._next_search = self._recorded + min(3 * self._recorded + 1, _LONGEST_WAIT)
        self._recorded += self._session.plan.recorded
        self.is_searching = False

    def _close(self) -> None:
        """Turn the mode off, and list the attention layers in which none was recognised."""
        self._mode.turn_off()
        self._state.signals = None
        for probe in self._registry.layers.values() if self._structure is not None else ():
            module, path = probe.layer.module, probe.layer.path
            is_inner = not any("Attention" in type(m).__name__ for m in [*module.modules()][1:])
            inside = {path, *(f"{path}.{name}" for name, _ in module.named_modules())}
            is_attention = probe.layer.type.endswith("Attention") and is_inner and probe.has_run
            if is_attention and self._measured.isdisjoint(inside):
                reason = (
                    "it uses a kernel of its own, or ran only in eval mode or without gradients"
                )
                reason += ", or in replicas" if self._state.replicas else ""
                self.list_unobserved(probe, reason)


def _is_capturing(device: torch.device) -> bool:
    return device.type != "cpu" and DeviceStream.of(device).is_capturing()


@contextmanager
def _unobtrusive(device: torch.device) -> Iterator[None]:
    """Keep the measuring out of autograd, autocast and the counts of a selective checkpoint."""
    with (
        torch.no_grad(),
        torch.autocast(device.type, enabled=False),
        internals.unseen_by_modes(),
    ):
        yield


def _write_attention(
    add: Callable[..., None],
    layer: str,
    part: int,
    is_shifted: bool,
    figures: NDArray[Any],
    queries: int,
) -> None:
    largest, entropy = figures
    if not is_shifted:
        add(names.LOGIT_MAX, layer, largest, queries, part * len(largest))
    add(names.ATTENTION_ENTROPY, layer, entropy, queries, part * len(largest))


def _write_router(add: Callable[..., None], layer: str, tokens: int, figures: NDArray[Any]) -> None:
    counts = figures[:-1].astype(float)
    add(names.EXPERT_SHARE, layer, counts / counts.sum(), tokens)
    add(names.ROUTER_ENTROPY, layer, figures[-1], tokens)
