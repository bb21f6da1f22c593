"""`JaxReceiver`, which takes a JAX program's tensors on the host and opens its steps."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray

from layerscope._frameworks.jax.trees import TreePath
from layerscope._record.receiver import Receiver, Value
from layerscope._record.series import TensorSeries
from layerscope._record.traced_passes import TracedPass

_ONCE_A_STEP = ("weight", "buffer")
_SCALED = ("activation_grad", "input_grad")


class JaxReceiver(Receiver):
    """The `Receiver` for JAX, where any tensor that arrives is training work and opens the step.

    Attributes:
        has_seen_weights: Whether a model or an optimizer has ever sent weights.
    """

    has_seen_weights = False
    # The latest step in which a copy of the model was trained.
    _shared_step = -1
    _is_in_scaled_pass = False
    # The latest loss scale, and the latest step whose gradients a scaler rejected.
    _loss_scale, _rejected_step = 1.0, -1

    @property
    def is_undone(self) -> bool:
        """Whether a loss scaler has told the loop to throw away this step's update."""
        return self._rejected_step == self.session.steps.number

    def begin_scaled_pass(self, scale: NDArray[Any]) -> None:
        """Note a pass's loss scale. A new one after a rejection tells that the step is over."""
        earlier, self._loss_scale = self._loss_scale, float(scale.flat[0])
        # The loop may have left out the call of the optimizer, which would have ended the step.
        if self.is_undone and not 1 < self._loss_scale == earlier:
            self.session.steps.complete()
        self.open_step()
        self._is_in_scaled_pass = True
        self.journal.scalar(self.session.step, "loss_scale", self._loss_scale)

    def note_verdict(self, is_finite: NDArray[Any]) -> None:
        """Note whether gradients that were made under a loss scale are finite."""
        self._is_in_scaled_pass = False
        if not is_finite.all():
            self._rejected_step = self.session.steps.number
            self.session.steps.skip_update()

    def wants(self, target: TensorSeries) -> bool:
        """Open the step, and tell whether to record this tensor. Weights count once in a step."""
        session, kind = self.session, target.series.kind
        # An update may be seen as it is applied, after its step is complete.
        if kind != "update":
            session.steps.open()
        elif self.is_undone:
            return False
        self.has_seen_weights |= kind == "weight"
        # Both the model and the optimizer send the weights, since either may be without them.
        if kind in _ONCE_A_STEP and (target.base or target).step == session.steps.number:
            return (
                bool(target.base)
                and self._shared_step == session.steps.number
                and super().wants(target)
            )
        return super().wants(target)

    def take(
        self, target: TensorSeries, value: Value, unscale: float = 1.0, shape: Any = None
    ) -> bool:
        """Record a tensor. A weight from the optimizer may replace one that a pass has sent."""
        if target.base and not target.site:
            if not self.wants(target):
                return True
            target = target.base
            target.step = -1
        if target.series.kind in _SCALED and self._is_in_scaled_pass and self._loss_scale:
            unscale /= self._loss_scale
        return super().take(target, value, unscale, shape)

    def take_change(self, update: TensorSeries, weight: NDArray[Any]) -> bool:
        return self.is_undone or super().take_change(update, weight)

    def overruling(self, target: TensorSeries) -> TensorSeries:
        """Return the series under which the optimizer sends a weight.

        Its value wins over the forward pass's, since a pass may have run on a copy of the model.
        """
        return replace(target, base=target)

    def take_attention(self, layer: str, site: TracedPass, summary: Any) -> None:
        self.open_step()
        super().take_attention(layer, site, summary)

    def open_step(self) -> None:
        self.session.steps.open()

    def disown(self, part: TreePath) -> None:
        """Withdraw the latest passes of a part of the model, since they trained a copy of it."""
        if self.passes.disown(part):
            self._shared_step = self.session.steps.number
            self.forget_state()
            what = "passes whose gradients were applied without rec.optimizer"
            self.journal.unobserved(self._shared_step, what, "they are taken for those of a copy")
