"""Three JAX primitives that compute nothing, and that every transformation carries along.

`when_differentiated` tells training from validation, `on_gradient` catches a gradient, and `emit`
sends tensors to the host.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from layerscope._record.jax import internals


def emit(
    message: Callable[..., None],
    unseen: Callable[[str, str], None],
    *tensors: Any,
    owner: object = None,
    carrier: Callable[..., Any] | None = None,
) -> None:
    """Have ``message`` called on the tensors when the program is lowered, or now if there is none.

    The host calls that it makes run in program order. Under `vmap` it gets the whole batch.
    ``unseen`` is told of anything that cannot be sent, with the reason. In a program that has
    the `carried_state` of ``owner``, the ``carrier`` is called in place of the message.
    """
    _emit_p.bind(*tensors, message=message, unseen=unseen, owner=owner, carrier=carrier)


def on_gradient(action: Callable[..., None], tensor: Any) -> Any:
    """Return the tensor. The backward pass calls ``action`` with its gradient."""
    return _gradient_p.bind(tensor, action=action)


def when_differentiated(in_training: Callable[..., Sequence[Any]], *tensors: Any) -> Sequence[Any]:
    """Return the tensors, passed through ``in_training`` if JAX differentiates this call.

    That may happen long after tracing, as when `grad` is applied to a jitted function.
    """
    marked: Sequence[Any] = _training_p.bind(*tensors, in_training=in_training)
    return marked


def _batch_first(tensors: Sequence[Any], axes: Sequence[int | None]) -> list[Any]:
    """Move each tensor's `vmap` axis to the front, so that its units stay on the last axis."""
    pairs = zip(tensors, axes, strict=True)
    return [jnp.moveaxis(tensor, axis, 0) if axis else tensor for tensor, axis in pairs]


def _batch_training(tensors: Any, axes: Any, **params: Any) -> Any:
    marked = _training_p.bind(*_batch_first(tensors, axes), **params)
    pairs = zip(marked, axes, strict=True)
    return [jnp.moveaxis(tensor, 0, axis) if axis else tensor for tensor, axis in pairs], axes


def _batch_gradient(tensors: Any, axes: Any, **params: Any) -> Any:
    marked = _gradient_p.bind(*_batch_first(tensors, axes), **params)
    return jnp.moveaxis(marked, 0, axes[0]) if axes[0] else marked, axes[0]


def _differentiate_gradient(primals: Any, tangents: Any, **params: Any) -> Any:
    if isinstance(tangents[0], ad.Zero):
        return primals[0], tangents[0]
    return primals[0], _gradient_p.bind(tangents[0], **params)


def _transpose_gradient(gradient: Any, _: Any, *, action: Callable[..., None]) -> Any:
    if not isinstance(gradient, ad.Zero):
        action(gradient)
    return [gradient]


def _emit_now(*tensors: Any, message: Callable[..., None], **_: Any) -> list[Any]:
    message(*tensors)
    return []


# `emit`. It has an effect, so it is never dropped, and it reads only primal values.
_emit_p = Primitive("layerscope_emit")
_emit_p.multiple_results = True
_emit_p.def_impl(_emit_now)
_emit_p.def_effectful_abstract_eval(lambda *_, **params: ([], set(internals.EFFECTS)))
mlir.register_lowering(_emit_p, internals.lower_message, cacheable=False)
ad.primitive_jvps[_emit_p] = lambda primals, _, **params: (_emit_p.bind(*primals, **params), [])
ad.primitive_transposes[_emit_p] = lambda _, *tensors, **params: [None] * len(tensors)
batching.primitive_batchers[_emit_p] = lambda tensors, axes, **params: (
    _emit_p.bind(*_batch_first(tensors, axes), **params),
    [],
)
internals.keep_out_of_recomputation(_emit_p)

# `on_gradient`. It moves to the tangent, and acts when that is transposed into a gradient.
_gradient_p = Primitive("layerscope_gradient")
_gradient_p.def_impl(lambda tensor, *, action: tensor)
_gradient_p.def_abstract_eval(lambda tensor, *, action: tensor)
mlir.register_lowering(_gradient_p, lambda ctx, tensor, *, action: [tensor], cacheable=False)
ad.primitive_jvps[_gradient_p] = _differentiate_gradient
ad.primitive_transposes[_gradient_p] = _transpose_gradient
batching.primitive_batchers[_gradient_p] = _batch_gradient

# `when_differentiated`. If it is still there at lowering, it is the identity.
_training_p: Primitive = internals.TrainingPrimitive("layerscope_training")
_training_p.def_impl(lambda *tensors, in_training: tensors)
_training_p.def_abstract_eval(lambda *tensors, in_training: tensors)
mlir.register_lowering(_training_p, lambda ctx, *tensors, in_training: tensors, cacheable=False)
batching.primitive_batchers[_training_p] = _batch_training
