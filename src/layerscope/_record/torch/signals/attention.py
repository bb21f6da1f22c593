"""Measures the largest logit and the mean entropy of each attention head.

A small call is measured whole. Of a large one, only some queries' rows are computed: evenly spread
ones for the entropy, and for each example and head the row most likely to hold the largest logit.
`measure_rows` does that with PyTorch's operations. On the CPU those cost far more than their
arithmetic, so `measure_plain` does the same in one call of the kernel where it can.
"""

from array import array
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.readings import FUSED, Reading
from layerscope._stats.kernel import attention as kernel

MOST_EXACT = 1 << 17
_SPREAD_QUERIES = 32
_NO_TENSOR = (0,) * 5
_HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head", "nhead", "heads")


class AttentionRows(NamedTuple):
    """What is known of some queries' rows.

    Attributes:
        figures: Each row's largest logit and its entropy, by example, head and row.
        spread: How many of the rows, from the first on, are a fair sample of all.
        queries: How many rows the call has for each head.
    """

    figures: Tensor
    spread: int
    queries: int


def is_large(reading: Reading) -> bool:
    """Tell whether a call has too many logits to measure them all."""
    if reading.form != FUSED:
        return reading.tensors["logits"].numel() > MOST_EXACT
    return (
        reading.tensors["query"].shape[:-1].numel() * reading.tensors["key"].shape[-2] > MOST_EXACT
    )


def measure_rows(reading: Reading, module: nn.Module, result: Any) -> AttentionRows:
    """Measure a reading's rows on its device. ``result`` is that of fused attention, if known."""
    first = reading.tensors["query" if reading.form == FUSED else "logits"]
    heads = int(reading.settings.get("heads") or _heads_of(module, first))
    first = _by_head(first, heads)
    if (
        reading.form != FUSED
        and reading.tensors["logits"].ndim == 4
        and first.shape[2] in (counts := _head_counts(module))
    ):
        # An einsum may put the queries before the heads.
        first = first if first.shape[1] in counts else first.transpose(1, 2)
    batch, heads, length = first.shape[:3]
    keys = reading.tensors["key"].shape[-2] if reading.form == FUSED else first.shape[-1]
    rows, spread = None, _spread(batch, heads, length, keys)
    if spread < length:
        promise = _saved_sums(first, result) if reading.form == FUSED else first.amax(-1)
        if promise is None:
            promise = torch.linalg.vector_norm(first, dim=-1)
        even = _even_rows(batch, heads, length, spread, first.device)
        rows = torch.cat([even, promise.argmax(-1, keepdim=True)], -1).unsqueeze(-1)
    logits = _fused_logits(reading, first, rows) if reading.form == FUSED else _pick(first, rows)
    shares = logits.softmax(-1, torch.float32)
    entropy = shares.xlogy_(shares).nansum(-1).neg_()
    return AttentionRows(torch.stack([logits.amax(-1).float(), entropy]), spread, batch * length)


def measure_plain(reading: Reading, result: Any) -> tuple[NDArray[Any], int] | None:
    """Return each head's largest logit and mean entropy as two rows, and the number of queries.

    The result is None unless it is fused attention over four axes of float32 on the CPU.
    """
    if reading.form != FUSED:
        return None
    query, key, mask = map(reading.tensors.get, ("query", "key", "mask"))
    if query is None or key is None or not (_is_plain(query) and _is_plain(key)):
        return None
    (batch, heads, length, width), (key_batch, key_heads, keys, _) = query.shape, key.shape
    is_boolean = mask is not None and mask.dtype is torch.bool
    if mask is not None and not (mask.is_cpu and (is_boolean or mask.dtype is torch.float32)):
        return None
    if key_batch != batch or heads % key_heads:
        return None
    spread, scale = _spread(batch, heads, length, keys), reading.settings["scale"]
    fields = [batch, heads, key_heads, length, keys, width, spread]
    fields += bool(reading.settings["causal"]), is_boolean
    fields += query.data_ptr(), *query.stride(), key.data_ptr(), *key.stride()
    with internals.unseen_by_modes():
        mask = None if mask is None else mask.detach().expand(batch, heads, length, keys)
        sums = _saved_sums(query, result) if spread < length else None
    fields += _NO_TENSOR if mask is None else (mask.data_ptr(), *mask.stride())
    is_usable = sums is not None and sums.dtype is torch.float32
    fields += (sums.data_ptr(), *sums.stride(), 0) if sums is not None and is_usable else _NO_TENSOR
    job, scratch, figures = (
        array("q", fields),
        array("f", bytes(4 * keys)),
        array("d", bytes(16 * heads)),
    )
    addresses = (each.buffer_info()[0] for each in (job, scratch, figures))
    kernel.measure_heads(*addresses, width**-0.5 if scale is None else float(scale))
    return np.frombuffer(figures).reshape(2, heads), batch * length


def _is_plain(tensor: Tensor) -> bool:
    is_float = tensor.is_cpu and tensor.dtype is torch.float32
    return is_float and tensor.ndim == 4 and tensor.stride(3) == 1 and not tensor.is_neg()


def _spread(batch: int, heads: int, length: int, keys: int) -> int:
    """Return how many evenly spread rows of each example are measured, which may be all."""
    rows = -(-_SPREAD_QUERIES // batch)
    return length if batch * heads * length * keys <= MOST_EXACT or rows + 1 >= length else rows


def head_figures(figures: NDArray[Any], spread: int) -> NDArray[Any]:
    """Return each head's largest logit and mean entropy. Wholly masked rows do not count."""
    tops, entropies = figures[0, :, :, :spread], figures[1, :, :, :spread]
    largest, counted = figures[0].max((0, 2)), ~(tops <= kernel.MASKED)
    with np.errstate(invalid="ignore"):
        entropy = (entropies * counted).sum((0, 2)) / counted.sum((0, 2))
    return np.stack([largest, np.where(np.isfinite(largest), entropy, np.nan)])


def _head_counts(module: nn.Module) -> list[int]:
    found = (vars(module).get(name) for name in _HEAD_COUNTS)
    return [count for count in found if type(count) is int and count > 0]


def _heads_of(module: nn.Module, tensor: Tensor) -> int:
    """Return how many heads share a tensor's first axis with the batch, if the layer says so."""
    fitting = (count for count in _head_counts(module) if len(tensor) % count == 0)
    return next(fitting, 1) if tensor.ndim == 3 else 1


def _by_head(tensor: Tensor, heads: int) -> Tensor:
    """Return a tensor with the axes example, head, row and column."""
    if tensor.ndim < 4:
        return tensor.reshape(-1, heads, *tensor.shape[-2:])
    return tensor if tensor.ndim == 4 else tensor.flatten(1, -3)


@lru_cache(maxsize=64)
def _even_rows(batch: int, heads: int, length: int, each: int, device: torch.device) -> Tensor:
    """Return ``each`` rows for each example, which together cover all positions evenly."""
    places = torch.arange(batch * each, device=device).view(each, 1, batch).permute(2, 1, 0)
    return ((2 * places + 1) * length // (2 * batch * each)).expand(batch, heads, each)


def _saved_sums(query: Tensor, result: Any) -> Tensor | None:
    """Return each row's log-sum-exp, if a fused kernel has saved it for the backward pass.

    It is at most the log of the row's length above its maximum, so it tells where the largest logit
    lies. Without it, the longest query is the best guess.
    """
    node = getattr(result, "grad_fn", None)
    for name in ("logsumexp", "log_sumexp") if node is not None else ():
        saved = internals.saved_tensor(node, name)
        if saved is not None and saved.shape[:2] == query.shape[:2] and saved.numel():
            is_exact = saved.shape == query.shape[:3]
            return saved if is_exact else saved.flatten(2)[..., : query.shape[2]]
    return None


def _pick(tensor: Tensor, rows: Tensor | None) -> Tensor:
    return tensor if rows is None else tensor.gather(2, rows.expand(-1, -1, -1, tensor.shape[-1]))


def _fused_logits(reading: Reading, query: Tensor, rows: Tensor | None) -> Tensor:
    """Compute the logits that fused attention never stores, for all rows or for some."""
    given, key = reading.tensors["query"], reading.tensors["key"]
    batch, heads, length, width = query.shape
    if given.ndim != 4 or key.shape[:1] != given.shape[:1]:
        # With grouped queries there are fewer keys' heads, which cannot be broadcast.
        sides = (
            (*given.shape[:-3], *key.shape[-3:])
            if given.ndim > 3
            else given.shape[:-2] + key.shape[-2:]
        )
        key = _by_head(key.expand(sides), heads)
    scale = reading.settings["scale"]
    # A wider copy of all keys is affordable only where the call is small.
    dtype = torch.float32 if rows is None else key.dtype
    picked = _pick(query, rows).to(dtype) * (width**-0.5 if scale is None else scale)
    grouped = picked.reshape(batch, key.shape[1], -1, width) @ key.to(dtype).mT
    logits: Tensor = grouped.view(batch, heads, -1, key.shape[2]).float()
    if reading.settings["causal"]:
        places = torch.arange(max(length, key.shape[2]), device=key.device)
        is_later = places[: key.shape[2]] > (places[:length, None] if rows is None else rows)
        logits.masked_fill_(is_later, -torch.inf)
    if (mask := reading.tensors.get("mask")) is not None:
        mask = _pick(_by_head(mask.expand(*given.shape[:-1], key.shape[2]), heads), rows)
        logits = logits.where(mask, -torch.inf) if mask.dtype is torch.bool else logits + mask
    return logits
