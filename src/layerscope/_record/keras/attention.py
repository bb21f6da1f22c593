"""Probes for attention in Keras: its own layers, ``dot_product_attention``, or written by hand."""

import threading
from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

from keras import ops

from layerscope._frameworks.keras import internals, keras_2
from layerscope._frameworks.patches import Function
from layerscope._record.keras.context import KerasContext, LayerCall
from layerscope._record.traced_signals import attention

_WITH_HEADS = "layers.MultiHeadAttention", "layers.GroupQueryAttention"
# These only apply the softmax, so the attention is that of the layer around them.
_APPLIERS = "layers.Softmax", "layers.Activation"


class _Nesting(threading.local):
    # Whether a fused attention is running, which may be made of the other operations.
    is_fused = False


class AttentionProbes:
    """The wrappers on the backend's operations, which summarise the attention of running layers.

    A softmax is attention if it runs in one of Keras's attention layers, or if it has the shape of
    the latest batched product of the same layer's call.
    """

    def __init__(self, context: KerasContext) -> None:
        self._context, self._nesting = context, _Nesting()
        # The paths of the layers whose attention was sent, or listed as unobserved.
        self._seen: set[str] = set()
        for module, name in internals.attention_operations():
            if name == "dot_product_attention":
                context.wrap_weakly(module, name, self._around_fused)
            else:
                context.wrap_weakly(module, name, self._around, name)
        context.on_layer.append(self._attach)

    def list_unrecognised(self, have_run: set[str]) -> None:
        """Note in the run which of these layers seem to attend, although nothing was seen."""
        context, session = self._context, self._context.session
        chosen = [entry for key, entry in context.layers.items() if key in context.chosen]
        types = {each.path: type(each.layer).__name__ for each in chosen if each.path in have_run}
        for path in attention.unrecognised(types, self._seen):
            what = f"the attention in {path!r}"
            session.journal.unobserved(max(session.step - 1, 0), what, attention.UNRECOGNISED)

    def _attach(self, layer: Any) -> None:
        # Over several axes, this layer does without the backend's softmax.
        if internals.is_keras(layer, "layers.Softmax") and _axis_count(layer) > 1:
            around = partial(self._around_wide_softmax, layer)
            self._context.patches.wrap(layer, "call", around, as_method=keras_2.is_layer(layer))

    def _around_fused(self, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        was_fused, self._nesting.is_fused = self._nesting.is_fused, True
        try:
            result = function(*args, **kwargs)
        finally:
            self._nesting.is_fused = was_fused
        self._see(lambda call: self._on_fused(call, *args, **kwargs), True)
        return result

    def _around(self, name: str, function: Function, /, *args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        if name == "softmax":
            self._see(lambda call: self._on_softmax(call, *args, **kwargs))
        elif len(args) == 2 + (name == "einsum"):
            self._see(partial(_note_product, args, result))
        return result

    def _around_wide_softmax(self, layer: Any, function: Function, /, *args: Any, **kw: Any) -> Any:
        result = function(*args, **kw)
        self._see(lambda call: self._on_wide_softmax(call, _axis_count(layer), *args, **kw))
        return result

    def _see(self, action: Callable[[LayerCall], None], is_attention: bool = False) -> None:
        """Call ``action`` with the call of the innermost running layer, if that is recorded."""
        context, state = self._context, self._context.thread_state
        if not state.calls or self._nesting.is_fused or not context.is_on():
            return
        callers = (c for c in reversed(state.calls) if not internals.is_keras(c.layer, *_APPLIERS))
        call = next(callers, None)
        if call is None or id(call.layer) not in context.chosen or internals.in_symbolic_scope():
            return
        if not state.suppressed:
            context.guard("attention", action)(call)
        elif is_attention:
            self._note_unseen(call, "it runs once for each time step")

    def _on_fused(
        self,
        call: LayerCall,
        query: Any,
        key: Any,
        value: Any,
        bias: Any = None,
        mask: Any = None,
        scale: Any = None,
        is_causal: bool = False,
        flash_attention: Any = None,
        attn_logits_soft_cap: Any = None,
        **_: Any,
    ) -> None:
        def compute(query: Any, key: Any, bias: Any, mask: Any, scale: Any) -> Any:
            reach = None, 0 if is_causal else None
            return attention.of_product(ops, query, key, bias, [mask], scale, reach)

        call.product = None
        if attn_logits_soft_cap is None:
            operands = (query, key, bias, mask, scale)
            self._send(call, compute, *(v if v is None else _tensor(v) for v in operands))
        else:
            self._note_unseen(call, "only some kernels apply attn_logits_soft_cap")

    def _on_softmax(self, call: LayerCall, x: Any, axis: Any = -1) -> None:
        shape, product = tuple(getattr(x, "shape", None) or ()), call.product
        is_builtin = internals.is_keras(call.layer, *_WITH_HEADS, "layers.Attention")
        if len(shape) < 3 or not (is_builtin or (product and _agree(product[0], shape))):
            return
        call.product = None
        is_usual = is_builtin or (product and product[1] and len(shape) <= 4)
        if is_usual and axis in (-1, len(shape) - 1):
            self._send(call, partial(attention.of_logits, ops), x)
        else:
            self._note_unseen(call, attention.UNUSUAL_AXES)

    def _on_wide_softmax(self, call: LayerCall, axes: int, inputs: Any, mask: Any = None) -> None:
        """Summarise the scores of a `MultiHeadAttention` with several ``attention_axes``."""

        def compute(logits: Any, mask: Any) -> Any:
            shape = ops.shape(logits)
            if mask is not None:
                logits = ops.where(ops.cast(mask, "bool"), logits, float("-inf"))
            sides = prod(shape[-2 * axes : -axes]), prod(shape[-axes:])
            return attention.of_logits(ops, ops.reshape(logits, (-1, shape[-2 * axes - 1], *sides)))

        if internals.is_keras(call.layer, *_WITH_HEADS):
            self._send(call, compute, inputs, mask)

    def _send(self, call: LayerCall, compute: Function, *tensors: Any) -> None:
        context = self._context
        if not any(0 in tuple(each.shape) for each in tensors if each is not None):
            path = context.layers[id(call.layer)].path
            self._seen.add(path)
            take = partial(context.handler.take_attention, path, call.site)
            context.channel.summarise(take, compute, *tensors)

    def _note_unseen(self, call: LayerCall, reason: str) -> None:
        session, path = self._context.session, self._context.layers[id(call.layer)].path
        self._seen.add(path)
        session.journal.unobserved(session.step, f"the attention in {path!r}", reason)


def _note_product(arguments: tuple[Any, ...], result: Any, call: LayerCall) -> None:
    """Remember a `matmul` or an `einsum`, if each example has its own pair of matrices."""
    *equation, left, right = arguments
    call.product = None
    if any(len(getattr(each, "shape", None) or ()) < 3 for each in (left, right)):
        return
    if any(isinstance(each, internals.Variable) for each in (left, right)):
        return
    is_usual = True
    if equation:
        given, _, made = equation[0].replace(" ", "").replace("...", ".").partition("->")
        first, _, second = given.partition(",")
        if len(made) < 3 or made[0] not in first or made[0] not in second:
            return
        # The queries come from one operand alone, and the keys from the other.
        owners = {(axis in first, axis in second) for axis in made[-2:]}
        is_usual = owners == {(True, False), (False, True)}
    call.product = tuple(result.shape), is_usual


def _agree(one: tuple[Any, ...], other: tuple[Any, ...]) -> bool:
    """Tell whether two shapes can be equal. On TensorFlow, a side may be unknown."""
    pairs = zip(one, other, strict=False)
    return len(one) == len(other) and all(a == b or None in (a, b) for a, b in pairs)


def _axis_count(softmax: Any) -> int:
    return len(softmax.axis) if isinstance(softmax.axis, tuple | list) else 1


def _tensor(value: Any) -> Any:
    return value if ops.is_tensor(value) else ops.convert_to_tensor(value)
