"""Every use of the private API of FSDP1, which is ``FullyShardedDataParallel``.

Each wrapped module has a *handle*, whose flat parameter holds this rank's partition between the
passes. See ``FlatParamHandle`` in ``torch/distributed/fsdp/_flat_param.py``.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor
from torch.optim import Optimizer

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.private_names import Feature
from layerscope._frameworks.torch.partitions.fragments import Fragment, Span
from layerscope._frameworks.torch.partitions.optimizer import Member, PartitionedOptimizer

LAYOUT = Feature("PyTorch", "weights, gradients and updates under FullyShardedDataParallel")

# By the id of a flat parameter and a place in it. Several optimizers may share a handle.
_made: WeakValueDictionary[tuple[int, int], Fragment] = WeakValueDictionary()


def wrapper_class() -> Any:
    """Return ``FullyShardedDataParallel``, or ``()`` if it is not loaded."""
    return loaded_class("torch.distributed.fsdp", "FullyShardedDataParallel")


def is_flattened(tensor: Tensor) -> bool:
    """Tell whether a tensor is a flat parameter, or with ``use_orig_params`` part of one."""
    return bool(vars(tensor).get("_fsdp_flattened"))


class FsdpPartitions(PartitionedOptimizer):
    """The view of an optimizer that holds flat parameters, or the original ones' pieces."""

    def __init__(self, inner: Optimizer, wrappers: Iterable[Any]) -> None:
        members: dict[int, list[Member]] = {}
        # With `use_orig_params`, the flat parameter that each original one lies in.
        self._flats: dict[Fragment, Tensor] = {}
        fragments: list[Fragment] = []
        held = {id(each) for group in inner.param_groups for each in group["params"]}
        with LAYOUT.attempt():
            for handle in _handles_near(held, wrappers):
                flat, own = handle.flat_param, _fragments_of(handle)
                fragments += own
                if flat._params is None:
                    size = _partition(flat).numel()
                    members[id(flat)] = [Member(f, _constant(flat), f.offset, size) for f in own]
                    continue
                for fragment in own:
                    original, self._flats[fragment] = fragment.original, flat
                    size = fragment.span.length
                    members[id(original)] = [Member(fragment, _constant(original), 0, size)]
        groups: list[list[Member | Tensor]] = [
            [member for each in group["params"] for member in members.get(id(each), [each])]
            for group in inner.param_groups
        ]
        super().__init__(inner, groups, fragments)

    # `GradScaler.step` gives these two to a fused optimizer.

    @property
    def found_inf(self) -> Any:
        return getattr(self.inner, "found_inf", None)

    @property
    def grad_scale(self) -> Any:
        return getattr(self.inner, "grad_scale", None)

    def _gradient_of(self, member: Member) -> Tensor | None:
        fragment = member.fragment
        if fragment.span.length or (flat := self._flats.get(fragment)) is None:
            return super()._gradient_of(member)
        # An original parameter has no gradient on the ranks that hold none of it.
        is_trained = flat.grad is not None and fragment.original.requires_grad
        return fragment.stand_in.new_empty(fragment.span.local_shape) if is_trained else None


def _constant(tensor: Tensor) -> Callable[[], Tensor]:
    return lambda: tensor


def _handles_near(held: set[int], wrappers: Iterable[Any]) -> list[Any]:
    """Return the handles in all wrapped models that have any of these parameters, by id."""
    found: dict[int, Any] = {}
    for wrapper in wrappers:
        inside = [vars(module).get("_handle") for module in wrapper.modules()]
        handles = [handle for handle in inside if hasattr(handle, "flat_param")]
        flats = [handle.flat_param for handle in handles]
        if any(id(each) in held for flat in flats for each in (flat, *(flat._params or ()))):
            # With an extension, the parameters were DTensors, of which it has only a shard.
            found |= {id(h): h for h in handles if not any(h.flat_param._param_extensions)}
    return list(found.values())


def _partition(flat: Any) -> Tensor:
    """Return this rank's partition, also while the flat parameter shows all ranks' values."""
    partition: Tensor = vars(flat).get("_local_shard", flat)
    return partition


def _fragments_of(handle: Any) -> list[Fragment]:
    flat, fragments = handle.flat_param, []
    part, parts = (handle.rank, handle.world_size) if handle.uses_sharded_strategy else (0, 1)
    by_place = {}
    for index, (info, shard) in enumerate(
        zip(flat._param_infos, flat._shard_param_infos, strict=True)
    ):
        if (fragment := _made.get((id(flat), index))) is None:
            start, length = shard.intra_param_start_idx or 0, shard.numel_in_shard or 0
            # A parameter with other strides, as in `channels_last`, is flattened as it lies.
            in_order = not hasattr(flat, "_contiguities") or flat._contiguities[index]
            span = Span(tuple(flat._shapes[index]), start, length, part, parts, in_order)
            original = flat if flat._params is None else flat._params[index]
            offset = shard.offset_in_shard or 0
            fragment = Fragment(original, span, partial(_partition, flat), offset)
            _made[id(flat), index] = fragment
            fragment.replace(info.module, info.param_name)
            fragment.hide(flat)
        by_place[id(info.module), info.param_name] = fragment
        fragments.append(fragment)
    for tied in flat._shared_param_infos:
        by_place[id(tied.prim_module), tied.prim_param_name].replace(tied.module, tied.param_name)
    return fragments
