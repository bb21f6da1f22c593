"""Lists the private names of JAX, Flax and optax that recording uses, by feature.

It can be imported whatever the version of JAX, and so tells whether internals.py can be.
"""

from functools import cache

import jax
import numpy as np

from layerscope._frameworks.private_names import Feature


def _names(module: str, *names: str) -> list[str]:
    return [f"jax._src.{module}:{name}" for name in names]


# What internals.py and primitives.py need, without which nothing of a step is recorded.
PROGRAMS = Feature(
    "JAX",
    "the model's tensors",
    *_names("ad_util", "Zero"),
    *_names("buffer_callback", "buffer_callback"),
    *_names("callback", "emit_python_callback", "_callback_op_sharding"),
    *_names("core", "Primitive.bind_with_trace", "ShapedArray", "Tracer", "abstract_token"),
    *_names("core", "eval_trace", "set_current_trace", "trace_ctx.trace"),
    *_names("effects", "Effect", "ordered_effects", "shardable_ordered_effects"),
    *_names("effects", "lowerable_effects", "control_flow_allowed_effects"),
    *_names("effects", "remat_allowed_effects", "custom_derivatives_allowed_effects"),
    *_names("effects", "partial_eval_kept_effects"),
    *_names("ffi", "build_ffi_lowering_function"),
    *_names("interpreters.ad", "JVPTrace", "JVPTracer", "LinearizeTrace", "LinearizeTracer"),
    *_names("interpreters.mlir", "TokenSet", "lower_fun", "register_lowering"),
    *_names("interpreters.mlir", "ModuleContext.add_host_callback"),
    *_names("interpreters.partial_eval", "DynamicJaxprTracer", "partial_eval_jaxpr_custom_rules"),
    *_names("mesh", "empty_abstract_mesh", "use_abstract_mesh"),
    *_names("sharding_impls", "SPMDAxisContext.manual_axes"),
    "jax.extend.mlir.dialects.stablehlo:partition_id",
    "jax.extend.mlir.dialects.sdy:TensorShardingPerValueAttr",
)
STATE = Feature(
    "JAX",
    "on an accelerator without callbacks in every step",
    *_names("core", "ClosedJaxpr", "Jaxpr.replace", "JaxprEqn.replace", "Var", "jaxprs_in_params"),
    *_names("dtypes", "register_canonicalize_value_handler"),
    *_names("interpreters.pxla", "MutationData", "_discharge_refs_jaxpr"),
    *_names("interpreters.pxla", "shard_arg_handlers", "shard_args"),
    *_names("named_sharding", "UNSPECIFIED"),
)
DATAFLOW = Feature("JAX", "the functions between layers", *_names("nn.functions", "__file__"))
LOSSES = Feature("JAX", "the loss and the data", *DATAFLOW.names, *_names("api", "vjp"))
ATTENTION = Feature(
    "JAX",
    "the signals of attention",
    *_names("nn.functions", "_dot_product_attention_xla", "_softmax", "_softmax_deprecated"),
    *_names("source_info_util", "Scope"),
    *LOSSES.names,
)
EXPORTS = Feature(
    "JAX",
    "a training step in a way that lets it be exported",
    *_names("export._export", "_export_internal"),
)
LINEN = Feature("Flax", "the activations of Linen", "flax.linen:Module._call_wrapped_method")


def _accumulator() -> object:
    import optax  # Keras uses JAX without it.

    return optax.MultiSteps(optax.identity(), 1)


ACCUMULATION = Feature(
    "optax", "the gradients that MultiSteps has accumulated", "_acc_update", sample=_accumulator
)


@cache
def rehearse() -> None:
    """Lower a tiny program that uses all our primitives, to find missing private attributes.

    Those cannot all be looked up by name. This way their feature is off before the user's step is
    traced.
    """
    if not PROGRAMS.works:
        return
    from layerscope._record.jax import internals, primitives

    def tell(*tensors: jax.Array) -> None:
        internals.ask_host(lambda: None)
        internals.tell_host(lambda *_: None, *tensors)

    def in_training(value: jax.Array) -> list[jax.Array]:
        internals.has_tangent(value)
        primitives.emit(tell, print, value)
        return [primitives.on_gradient(lambda _: None, value)]

    def loss(value: jax.Array) -> jax.Array:
        value = jax.nn.relu(value)
        if DATAFLOW.works:
            with DATAFLOW.attempt():
                internals.operation_name(internals.origin(internals.staged(value))[0])
        [marked] = primitives.when_differentiated(in_training, value)
        result: jax.Array = marked
        return result

    with PROGRAMS.attempt():
        jax.jit(jax.grad(loss)).lower(np.float32(1))
