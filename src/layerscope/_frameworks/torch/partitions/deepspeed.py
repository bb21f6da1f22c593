"""Every use of the private API of DeepSpeed's optimizers.

Except in float32 without ZeRO, DeepSpeed wraps the user's optimizer, and gives it *master* weights
in place of the model's. The wrapper's ``step`` checks for overflow, unscales and clips, and then
calls the user's optimizer, under ZeRO once for each group. See ``deepspeed/runtime``.
"""

from collections.abc import Callable, Iterator
from functools import partial
from operator import getitem
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.optim import Optimizer

from layerscope._frameworks.identify import loaded_class
from layerscope._frameworks.private_names import Feature
from layerscope._frameworks.torch.distributed_internals import is_split_by_hand
from layerscope._frameworks.torch.partitions.fragments import Fragment, Span
from layerscope._frameworks.torch.partitions.optimizer import Member, PartitionedOptimizer

LAYOUT = Feature("DeepSpeed", "weights, gradients and updates under DeepSpeed")

# The number of a parameter's group, the parameter, and its fragment if that can be read.
_Found = Iterator[tuple[int, Tensor, Fragment | None]]


def wrapper_class() -> Any:
    """Return the base class of DeepSpeed's wrappers, or ``()`` if DeepSpeed is not loaded."""
    return loaded_class("deepspeed.runtime.base_optimizer", "DeepSpeedOptimizer")


def optimizer_of_engine(model: Any) -> Any:
    """Return the optimizer of a ``DeepSpeedEngine`` that trains, or else None."""
    if isinstance(model, loaded_class("deepspeed", "DeepSpeedEngine")):
        optimizer = vars(model).get("optimizer")
        return optimizer if isinstance(optimizer, (Optimizer, wrapper_class())) else None
    return None


def is_superseded(wrapper: Any) -> bool:
    """Tell whether a later engine has taken over the parameters of a ZeRO wrapper."""
    members = vars(wrapper)
    if flats := members.get("bit16_groups_flat") or members.get("bf16_groups_flat"):
        first = (members.get("bit16_groups") or members["bf16_groups"])[0][0]
        return bool(first.untyped_storage().data_ptr() != flats[0].untyped_storage().data_ptr())
    groups = members.get("fp16_groups") or [[]]
    return any(vars(first).get("_z3_optimizer", wrapper) is not wrapper for first in groups[0][:1])


class DeepSpeedPartitions(PartitionedOptimizer):
    """The view of one of DeepSpeed's wrappers. Its stand-ins show the master weights.

    Attributes:
        wrapper: DeepSpeed's optimizer.
        grad_scale: What the gradients that are shown have still to be divided by, if anything.
    """

    # The wrapper's methods that multiply the loss by the loss scale.
    SCALING = ("scale_if_loss", "backward")
    # Those that move the master weights, in order to free their memory.
    MOVING = ("offload_states", "reload_states")

    def __init__(self, wrapper: Any) -> None:
        self.wrapper, inner = wrapper, wrapper.optimizer
        self.grad_scale: float | None = None
        found, frozen = [], []
        with LAYOUT.attempt():
            found, frozen = list(_trained(wrapper)), list(_frozen(wrapper))
        groups: list[list[Member | Tensor]] = [[] for _ in inner.param_groups]
        fragments = frozen
        for group, parameter, fragment in found:
            if fragment is None or not _is_same_on_all_ranks(parameter):
                groups[group].append(parameter)
            else:
                size = fragment.flat().numel()
                groups[group].append(Member(fragment, fragment.flat, fragment.offset, size))
                fragments.append(fragment)
        for fragment in fragments:
            fragment.replace(fragment.original)
        super().__init__(inner, groups, fragments)

    @property
    def backup(self) -> Optimizer | None:
        """The second optimizer, which ZeRO 3 has if only some of the state is offloaded."""
        backup: Optimizer | None = vars(self.wrapper).get("backup_optimizer")
        return backup

    @property
    def overflowed(self) -> bool:
        """Whether the latest ``step`` found gradients that were not finite, and did nothing."""
        return bool(getattr(self.wrapper, "overflow", False))

    @property
    def loss_scale(self) -> float:
        """What the loss is multiplied by. It is 1 without float16."""
        members = vars(self.wrapper)
        if members.get("custom_loss_scaler"):
            return float(members["external_loss_scale"])
        scaler = members.get("loss_scaler") or members.get("loss_scale_config") or self.wrapper
        return float(getattr(scaler, "cur_scale", 1.0))

    @property
    def norm_before_clipping(self) -> float | Tensor | None:
        """The whole gradient's norm in the latest ``step``, if that clips."""
        members = vars(self.wrapper)
        return members.get("_global_grad_norm") if members.get("clip_grad") else None


def _is_same_on_all_ranks(parameter: Tensor) -> bool:
    """Tell whether its name means one tensor in the whole job, unlike an expert's."""
    return not is_split_by_hand(parameter) and vars(parameter).get("allreduce", True)


def _item(wrapper: Any, name: str, index: int) -> Callable[[], Tensor]:
    return lambda: getattr(wrapper, name)[index]


def _trained(wrapper: Any) -> _Found:
    if hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return _of_stage_3(wrapper)
    if hasattr(wrapper, "single_partition_of_fp32_groups"):
        return _of_stages_1_and_2(wrapper, wrapper.bit16_groups, "single_partition_of_fp32_groups")
    if hasattr(wrapper, "fp32_groups_flat_partition"):
        return _of_stages_1_and_2(wrapper, wrapper.bf16_groups, "fp32_groups_flat_partition")
    return _of_stage_0(wrapper)


def _of_stage_0(wrapper: Any) -> _Found:
    """Each rank has all master weights: one for each parameter, or one flat one for each group."""
    for group, parameters in enumerate(wrapper.fp16_groups):
        offset = 0
        for index, parameter in enumerate(parameters):
            span = Span(tuple(parameter.shape), 0, parameter.numel())
            if hasattr(wrapper, "fp32_groups_flat"):
                flat = _item(wrapper, "fp32_groups_flat", group)
                yield group, parameter, Fragment(parameter, span, flat, offset)
                offset += span.length
            else:
                master: Any = partial(getitem, wrapper.fp32_groups[group], index)
                yield group, parameter, Fragment(parameter, span, master, 0)


def _of_stages_1_and_2(wrapper: Any, groups: Any, masters: str) -> _Found:
    """Each group's parameters are views of one flat tensor, which is cut into equal partitions.

    Their ``_hp_mapping`` is not used, since it is wrong under ``round_robin_gradients``.
    """
    for group, parameters in enumerate(groups):
        ranks, flat = wrapper.real_dp_process_group[group], _item(wrapper, masters, group)
        part, parts, size = dist.get_rank(ranks), dist.get_world_size(ranks), flat().numel()
        origin = min(parameter.storage_offset() for parameter in parameters) + part * size
        for parameter in parameters:
            begins = parameter.storage_offset() - origin
            offset, end = max(begins, 0), min(begins + parameter.numel(), size)
            start, length, offset = (
                (offset - begins, end - offset, offset) if end > offset else (0, 0, 0)
            )
            span = Span(tuple(parameter.shape), start, length, part, parts)
            yield group, parameter, Fragment(parameter, span, flat, offset)


def _of_stage_3(wrapper: Any) -> _Found:
    """ZeRO 3 cuts each parameter by itself, and joins the padded pieces into sub-groups."""
    for index, parameters in enumerate(wrapper.fp16_groups):
        flat, offset = _item(wrapper, "fp32_partitioned_groups_flat", index), 0
        # Masters that are swapped to a disk are in memory only during their own update.
        is_readable = not wrapper._swappable_optimizer_subgroup(index)
        for parameter in parameters:
            fragment = Fragment(parameter, _span(parameter), flat, offset) if is_readable else None
            yield wrapper.sub_group_to_group_id[index], parameter, fragment
            offset += parameter.partition_numel()


def _frozen(wrapper: Any) -> Iterator[Fragment]:
    """Yield the fragments of what ZeRO 3 partitions and does not train, and so has no master."""
    if not hasattr(wrapper, "fp32_partitioned_groups_flat"):
        return
    trained = {id(parameter) for group in wrapper.fp16_groups for parameter in group}
    for parameter in wrapper.module.parameters():
        own = vars(parameter).get("ds_tensor")
        if id(parameter) in trained or own is None or not _is_same_on_all_ranks(parameter):
            continue
        is_plain = own.dtype == parameter.dtype and not hasattr(own, "ds_quant_scale")
        if is_plain and own.final_location is None:
            yield Fragment(parameter, _span(parameter), partial(getattr, parameter, "ds_tensor"), 0)


def _span(parameter: Any) -> Span:
    ranks, size = parameter.ds_process_group, parameter.partition_numel()
    part, parts = dist.get_rank(ranks), dist.get_world_size(ranks)
    length = max(min(size, parameter.ds_numel - part * size), 0)
    return Span(tuple(parameter.ds_shape), part * size if length else 0, length, part, parts)
