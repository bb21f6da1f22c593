"""Bounded samples of a batch's tensors, and the counts that describe a series of them."""

from collections.abc import Sequence
from functools import lru_cache
from math import ceil, isfinite, prod
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Figures = dict[str, Any]

_MOST_EXAMPLES = 64
_MOST_FEATURES = 128
# Token ids are kept in whole rows, since their order shows how the targets are shifted.
_MOST_TOKENS = 8192
_MOMENTS = ("min", "max", "mean", "std")
_HASH_WEIGHTS = np.random.default_rng(0).integers(2**63, size=_MOST_TOKENS, dtype=np.uint64) * 2 + 1


class Sample(NamedTuple):
    """The values that `sample_index` picks from a tensor, with the tensor's shape and type."""

    values: Array
    shape: tuple[int, ...]
    dtype: str

    @property
    def rows(self) -> Array:
        """The values, with one row for each example."""
        return self.values.reshape(len(self.values), -1)


@lru_cache(maxsize=256)
def sample_index(shape: tuple[int, ...], is_integer: bool) -> tuple[slice, ...]:
    """Return the slices that pick evenly spaced examples, and the same places in each."""
    examples = slice(None, None, ceil(shape[0] / _MOST_EXAMPLES))
    if is_integer and len(shape) == 2 and shape[1] > 1:
        rows = min(max(_MOST_TOKENS // shape[1], 2), _MOST_EXAMPLES)
        return slice(rows), slice(_MOST_TOKENS)
    return examples, *even_slices(shape[1:], _MOST_FEATURES)


@lru_cache(maxsize=1024)
def even_slices(shape: tuple[int, ...], most: int) -> tuple[slice, ...]:
    """Return slices that pick at most ``most`` evenly spaced elements, thinning long axes first."""
    kept = list(shape)
    while prod(kept) > most:
        longest = kept.index(max(kept))
        kept[longest] = kept[longest] * 3 // 4
    strides = (ceil(size / count) if count else 1 for size, count in zip(shape, kept, strict=True))
    return tuple(slice(stride // 2, None, stride) for stride in strides)


def row_hashes(sample: Sample) -> NDArray[np.uint64]:
    """Return a number for each example that is equal for equal ones. None is ever stored."""
    bits = np.ascontiguousarray(sample.rows, np.float32).view(np.uint32)
    hashes: NDArray[np.uint64] = (bits * _HASH_WEIGHTS[: bits.shape[1]]).sum(1)
    return hashes


def value_figures(rows: Array) -> list[Figures]:
    """Return, for each row, the range and moments of its finite values and the others' shares."""
    wide, finite = rows.astype(np.float64), np.isfinite(rows)
    if not rows.size:
        return [{} for _ in rows]
    if finite.all():
        columns = np.stack([wide.min(1), wide.max(1), wide.mean(1), wide.std(1)], 1)
        return [dict(zip(_MOMENTS, each, strict=True)) for each in columns.tolist()]
    return [
        ({} if kept.all() else {"nans": np.isnan(row).mean(), "infs": np.isinf(row).mean()})
        | value_figures(row[kept][None])[0]
        for row, kept in zip(wide, finite, strict=True)
    ]


def describe(samples: Sequence[Sample], ignored: float | None = None) -> Figures:
    """Return the figures of one tensor over several batches, without its ``ignored`` values."""
    last, sizes = samples[-1], [sample.shape[0] for sample in samples]
    values = np.concatenate([sample.values.ravel() for sample in samples])
    figures: Figures = {"batches": len(samples), "shape": list(last.shape), "dtype": last.dtype}
    figures["batch_sizes"] = [min(sizes), max(sizes)]
    if ignored is not None:
        figures["ignored"] = np.mean(values == ignored)
        values = values[values != ignored]
    figures |= value_figures(values[None])[0]
    alike = np.concatenate([s.rows for s in samples if s.rows.shape[1] == last.rows.shape[1]])
    if alike.shape[1] > 1:
        figures["blank"] = np.mean((alike == alike[:, :1]).all(1))
    if values.size and (values.dtype.kind != "f" or (values == np.round(values)).all()):
        figures |= _class_figures(samples, values, ignored)
    if last.values.dtype.kind == "f" and alike.shape[1] > 1 and len(alike) >= 16:
        spreads = alike.std(0, dtype=np.float64)
        if len(varying := spreads[spreads > 0]):
            figures["feature_stds"] = np.quantile(varying, [0, 0.5, 1]).tolist()
    return figures


def entropy_of(labels: Array) -> float:
    """Return the entropy of the labels' frequencies, in nats."""
    shares = np.unique(labels, return_counts=True)[1] / len(labels)
    return float(-(shares * np.log(shares)).sum())


def _class_figures(samples: Sequence[Sample], values: Array, ignored: float | None) -> Figures:
    """Return the figures of whole numbers, such as labels and token ids."""
    classes, counts = np.unique(values, return_counts=True)
    figures = {
        "classes": len(classes),
        "top_share": counts.max() / len(values),
        "entropy": entropy_of(values),
    }
    if samples[-1].rows.shape[1] == 1:
        own = [sample.values[sample.values != ignored] for sample in samples]
        figures["classes_in_batch"] = np.mean([len(set(each.ravel().tolist())) for each in own])
    elif all(sample.values.ndim == 2 for sample in samples):
        top = classes[counts.argmax()]
        ends = [np.cumprod(sample.values[:, ::-1] == top, axis=1).sum() for sample in samples]
        figures["padding"] = sum(ends) / len(values)
        figures |= {} if ignored is None else _end_figures(samples, ignored)
    return figures


def _end_figures(samples: Sequence[Sample], ignored: float) -> Figures:
    """Return how often rows of labels begin and end ignored, and how often they end alike."""
    counted = [sample.values != ignored for sample in samples]
    lasts = np.concatenate(
        [
            sample.values[np.arange(len(known)), -1 - known[:, ::-1].argmax(1)]
            for sample, known in zip(samples, counted, strict=True)
        ]
    )
    return {
        "ignored_first": 1 - np.mean([known[:, 0].mean() for known in counted]),
        "ignored_last": 1 - np.mean([known[:, -1].mean() for known in counted]),
        "same_end": np.unique(lasts, return_counts=True)[1].max() / len(lasts),
    }


def rounded(value: Any) -> Any:
    """Return nested figures as plain data with five digits, and None for what is not finite."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float):
        return float(f"{value:.5g}") if isfinite(value) else None
    if isinstance(value, dict):
        return {key: rounded(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [rounded(item) for item in value]
    return value
