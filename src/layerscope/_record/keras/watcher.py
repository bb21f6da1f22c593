"""The Keras watcher, which puts the wrappers on models and optimizers, and takes them off again."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

from numpy.typing import NDArray

from layerscope._frameworks.keras import internals, keras_2
from layerscope._frameworks.keras.structure import is_loop
from layerscope._record.adapters import check_features
from layerscope._record.glances import LIGHT_KINDS
from layerscope._record.hparams.gatherer import OptimizerSettings
from layerscope._record.keras.attention import AttentionProbes
from layerscope._record.keras.context import KerasBackend, KerasContext
from layerscope._record.keras.fit import FitProbe
from layerscope._record.keras.layers import LayerProbes
from layerscope._record.keras.optimizer_settings import describe_optimizer
from layerscope._record.keras.optimizers import OptimizerProbe
from layerscope._record.keras.wiring.records import KerasWiring
from layerscope._record.plan import StepPlan
from layerscope._record.session import Session
from layerscope._record.watcher import Watcher
from layerscope._stats.schema import KINDS


class KerasWatcher(Watcher):
    """Wraps Keras layers, optimizers and ``fit``, so that a step sends its own tensors.

    ``attach_more`` adds further wrappers, such as those for TensorFlow's hand-written loops.
    """

    light_kinds = LIGHT_KINDS

    def __init__(
        self,
        session: Session,
        models: Mapping[str, Any],
        given: Sequence[Any],
        backend: KerasBackend,
        attach_more: Callable[[KerasContext], None],
    ) -> None:
        self._session = session
        self._context = context = KerasContext(session, models, given, backend)
        self._models = [model for model in models.values() if internals.is_keras(model, "Model")]
        # The optimizers hold these only weakly.
        self._optimizers: dict[int, OptimizerProbe] = {}
        self._settings: list[OptimizerSettings] = []
        self._attention: AttentionProbes | None = None
        with ExitStack() as on_failure:
            on_failure.callback(context.undo.close)
            self._layers = LayerProbes(context)
            if check_features(session, internals.CALLS):
                context.on_layer.append(self._layers.attach)
                context.undo.callback(self._layers.listen_for_taps())
                if session.wants_signals and check_features(session, internals.ATTENTION):
                    self._attention = AttentionProbes(context)
            context.on_optimizer.append(self._probe)
            session.steps.count_model_calls()
            context.refresh()
            is_wanted = self._models and (session.options.records or session.options.probe)
            works = is_wanted and check_features(session, internals.WIRING)
            self._wiring = wiring = KerasWiring(context) if works else None
            self._fits = [FitProbe(context, model, wiring) for model in self._models]
            attach_more(context)
            on_failure.pop_all()
        self._tapped = set(filter(session.may_tap, KINDS))

    def complete_step(self) -> None:
        self._context.handler.settle()
        if self._wiring:
            self._wiring.records.complete_step()

    def optimizer_settings(self) -> list[OptimizerSettings]:
        return self._settings

    def prepare_flush(self) -> bool:
        return self._context.handler.passes.are_undecided

    def take_state(self, plan: StepPlan) -> None:
        context = self._context
        for model in self._models:
            internals.sync_state(model)
        context.refresh()
        found = [
            (context.tensor_series(slot.kind, slot), slot.variable) for slot in context.variables
        ]
        if "optimizer_state" in plan.taps:
            probes = [self._optimizers[id(optimizer)] for optimizer in context.optimizers]
            found += [pair for probe in probes for pair in probe.state_ports()]
        for target, variable in found:
            for tap in plan.taps.get(target.series.kind, ()):
                tap(plan.step, target.series, 0, internals.stored_value(variable))

    def to_array(self, tensor: Any) -> NDArray[Any]:
        return self._context.backend.to_array(tensor)

    def path_of(self, layer: object) -> str | None:
        found = self._context.layers.get(id(layer))
        return found.path if found else None

    def catch_up(self) -> None:
        self._context.handler.renew(self._session)
        self._context.channel.catch_up()

    def on_new_plan(self) -> None:
        self._context.backend.on_new_plan()

    def detach(self) -> None:
        self._context.undo.close()
        self._context.handler.settle()
        if self._wiring:
            self._wiring.records.close()
        self._list_blind_spots()

    def on_new_metric(self) -> None:
        """Have the step traced again if a metric needs whole tensors that it does not send yet."""
        if added := set(filter(self._session.may_tap, KINDS)) - self._tapped:
            self._tapped |= added
            # Of the other kinds, only XLA leaves out the whole tensors, and its channel says so.
            event = "a metric was registered" if added - set(self._session.options.kinds) else None
            for fit in self._fits:
                fit.renew(event)
            self._context.backend.trace_again(self._context, event)

    def _probe(self, optimizer: Any) -> None:
        kind = OptimizerProbe
        if keras_2.is_optimizer(optimizer):
            # Not earlier, since it imports TensorFlow.
            from layerscope._record.keras.keras_2_optimizers import Keras2OptimizerProbe

            kind = Keras2OptimizerProbe
        self._optimizers[id(optimizer)] = kind(self._context, optimizer)
        # Now, since a running step may hold the optimizer's variables.
        if found := self._session.boundary.guard("hyperparameters", describe_optimizer)(optimizer):
            self._settings.append(found)

    def _list_blind_spots(self) -> None:
        """Note in the run which layers never ran, and whether no optimizer was ever applied."""
        context, have_run = self._context, self._layers.have_run
        unobserved = partial(self._session.journal.unobserved, max(self._session.step - 1, 0))
        if not have_run:
            return
        if self._attention:
            self._attention.list_unrecognised(have_run)
        if not context.handler.has_updated:
            reason = "no optimizer of the model, and none given to watch, was applied"
            unobserved("the gradients and updates", reason)
        loops = tuple(f"{entry.path}/" for entry in context.layers.values() if is_loop(entry.layer))
        for identity, entry in context.layers.items():
            if identity in context.chosen and entry.path not in have_run:
                reason = (
                    "the layer runs once for each time step"
                    if entry.path.startswith(loops)
                    else "the layer was never called in a training step"
                )
                unobserved(f"the activations of {entry.path!r}", reason)
