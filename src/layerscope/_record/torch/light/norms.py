"""Measures the norms of many parameters' gradients, in one operation for each device and dtype."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.device_streams import DeviceStream
from layerscope._frameworks.torch.memory import is_dense
from layerscope._frameworks.torch.sharding import local_values
from layerscope._record.torch.incidents.finiteness import float_values
from layerscope._record.torch.parameters import ParameterProbe

_READ_AS_THEY_ARE = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def gradient_norms(
    probes: Iterable[ParameterProbe],
) -> Iterator[tuple[list[ParameterProbe], Tensor]]:
    """Yield groups of the parameters that have a gradient, each with a vector of their norms.

    A norm is that of this rank's shard, and stays on its device.
    """
    groups: dict[tuple[torch.device, torch.dtype], dict[ParameterProbe, Tensor]] = defaultdict(dict)
    for probe in probes:
        gradient = probe.parameter.grad
        if gradient is not None and (values := _values_of(gradient)) is not None:
            groups[values.device, values.dtype][probe] = values
    for (device, dtype), group in groups.items():
        if not (next(iter(group.values())).is_meta or DeviceStream.of(device).is_capturing()):
            # In half precision, a norm would have three digits, or overflow.
            wide = torch.promote_types(dtype, torch.float32)
            yield list(group), torch.stack(internals.norms_of(list(group.values()), 2, dtype=wide))


def _values_of(gradient: Tensor) -> Tensor | None:
    """Return a dense real tensor with the norm of this rank's share of a gradient, if readable."""
    values = gradient if type(gradient) is Tensor else local_values(gradient)
    is_plain = type(values) is Tensor and is_dense(values) and values.dtype in _READ_AS_THEY_ARE
    if not values.numel():
        # The other ranks' shares count only if this one's is there too.
        return torch.zeros(1, device=values.device)
    if is_plain:
        return values
    # A sparse gradient may list a row several times.
    return float_values(values.coalesce() if values.is_sparse else values)
