"""Measures the update of a large weight on its device, as `_stats.updates` does on the host.

Only a sample of a large weight is kept from before the update, and that misses an update which is
concentrated in a few places. A sketch (a few sums with random signs) gives the update's norm
independently. If the two disagree, later updates also read the runs of consecutive elements where
the gradient is largest.

Nothing here waits for the device. So every tensor has a size that the host knows in advance, and
the comparison is made only when the row arrives.
"""

from collections.abc import Callable
from functools import reduce
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from layerscope._frameworks.torch.device_streams import DeviceStream, widest_real
from layerscope._record.torch.device import elements, reductions
from layerscope._record.torch.device.reductions import DeviceReduction
from layerscope._stats.kernel.element_runs import SIGN_STARTS, SKETCH
from layerscope._stats.layout import UPDATE_RUN
from layerscope._stats.sampling import scattered, uniform, update_positions
from layerscope._stats.updates.check import most_chosen, signs, wide_picks
from layerscope._stats.updates.evenness import Evenness, Row

_CHUNK = 1 << 21
_WIDENING = ("cuda", "meta")


class MeasuredUpdate(NamedTuple):
    """The result of measuring one update.

    ``judge`` has to be called on the host with the finished row and the values of ``numbers``.
    """

    judge: Callable[..., None]
    numbers: list[Tensor]
    # A better estimate that replaces the ordinary sample, if there is one.
    reduced: DeviceReduction | None = None
    implied_zeros: int = 0


class _SavedRuns(NamedTuple):
    """Runs of a weight's elements from before an update.

    The first ``sampled`` runs are a sample of all those that were not chosen. The others were
    chosen.
    """

    runs: Tensor
    sampled: int
    values: Tensor


class _SavedRows(NamedTuple):
    """Rows of a table from before a sparse update.

    ``named`` are the indices in this gradient, and ``rows`` adds those of the previous one. Both
    are sorted.
    """

    named: Tensor
    rows: Tensor
    values: Tensor


class DeviceUpdateCheck:
    """Checks whether the sample of one large weight represents its updates, and reads more if not.

    ``on_absent`` is called with the reason if an update cannot be measured.
    """

    def __init__(self, on_absent: Callable[[str], None]) -> None:
        self.evenness = Evenness(on_absent)
        self._before: _SavedRuns | _SavedRows | None = None
        # The runs that were read last time and how much each changed. Momentum moves them again.
        self._moved: tuple[Tensor, Tensor] | None = None
        self._named: Tensor | None = None

    @property
    def has_saved(self) -> bool:
        """Whether any runs or rows were saved, which `measure` will read again."""
        return self._before is not None

    @property
    def has_saved_runs(self) -> bool:
        """Whether runs were saved for the coming update. Only a sketch can check those."""
        return isinstance(self._before, _SavedRuns)

    def begin(self) -> None:
        """Prepare for an update."""
        self._before = None

    def see_gradient(self, stream: DeviceStream, flat: Tensor, *gradients: Tensor) -> None:
        """Save the runs of the weight where a dense gradient and any momentum are largest."""
        self._choose(stream, flat, reduce(torch.add, map(_run_sizes, gradients)))

    def see_rows(self, stream: DeviceStream, table: Tensor, rows: Tensor) -> None:
        """Save the rows that a sparse gradient, and any sparse momentum, are about to change."""
        earlier, self._named = self._named, rows.sort().values
        listed = self._named if earlier is None else torch.cat([rows, earlier.to(rows.device)])
        if not len(rows):
            return
        if not self.evenness.moves_other_rows:
            everything = len(listed) >= len(table)
            listed = torch.arange(len(table), device=rows.device) if everything else listed
            listed = listed.sort().values
            self._before = _SavedRows(self._named, listed, table[listed])
            return
        width, runs = table.size(1), table.numel() // UPDATE_RUN
        offsets = torch.arange(0, width + UPDATE_RUN - 1, UPDATE_RUN, device=rows.device)
        touched = (rows[:, None] * width + offsets.clamp(max=width - 1)) // UPDATE_RUN
        sizes = torch.zeros(runs, device=rows.device)
        self._choose(
            stream, table.view(-1), sizes.index_fill_(0, touched.clamp(max=runs - 1).view(-1), 1)
        )

    def measure(
        self,
        stream: DeviceStream,
        weight: Tensor,
        sampled_change: Callable[[], Tensor],
        sketched: bool,
    ) -> MeasuredUpdate:
        """Measure the update that has just been made to a weight's elements.

        ``sampled_change`` returns the change of the ordinary sample. If the weight was
        ``sketched``, the caller adds the sketches' norm to the numbers.
        """
        before, self._before = self._before, None
        judge = self.evenness.judge_sketched if sketched else self.evenness.judge_sample
        if before is None:
            return MeasuredUpdate(judge, [])
        flat = flat_reals(weight)
        if isinstance(before, _SavedRows):
            table = flat.view(-1, before.values.size(1))
            change = difference(table[before.rows], before.values)
            change = torch.where(_is_first(before.rows)[:, None], change, 0)
            sampled = elements.positions(stream, update_positions, len(flat)) // table.size(1)
            strayed = _any_outside(sampled_change().abs() > 0, sampled, before.named)
            strayed |= _any_outside((change.abs() > 0).any(1), before.rows, before.named)
            reduced = reductions.reduce_in_chunks(stream, change, elements.UnitLayout())
            zeros = len(flat) - change.numel()
            return MeasuredUpdate(self._judge_sparse, [strayed.float()], reduced, zeros)
        change = difference(_read(flat, before.runs), before.values)
        self._moved = before.runs, _run_sizes(change)
        sample, chosen = change.tensor_split([before.sampled * UPDATE_RUN])
        return MeasuredUpdate(
            judge, [], reductions.reduce_strata(stream, chosen, sample, len(flat))
        )

    def _judge_sparse(self, row: Row, strayed: float, norm: float | None = None) -> None:
        # The summary assumes that no other rows changed. If some did, a matching norm is no proof.
        self.evenness.judge_sparse(row, None if strayed else norm, bool(strayed))

    def _choose(self, stream: DeviceStream, flat: Tensor, sizes: Tensor) -> None:
        """Save the runs with the largest ``sizes`` or latest change, and a sample of the rest."""
        room = most_chosen(len(flat))
        if self._moved is not None and self._moved[0].device == sizes.device:
            runs, changes = self._moved
            changes, places = changes.topk(min(room // 2, len(changes)))
            sizes.index_add_(
                0, runs[places], torch.where(changes > 0, torch.inf, 0).to(sizes.dtype)
            )
        chosen, left = sizes.topk(room).indices.sort().values, len(sizes) - room
        sample = chosen[:0]
        if left:
            sample = elements.positions(stream, scattered, min(wide_picks(len(flat)), left), left)
            # Convert indices among the runs that were not chosen into indices among all runs.
            gaps = chosen - torch.arange(room, device=chosen.device)
            sample = sample + torch.searchsorted(gaps, sample, right=True)
        runs = torch.cat([sample, chosen])
        self._before = _SavedRuns(runs, len(sample), _read(flat, runs))


def reduce_table(stream: DeviceStream, table: Tensor, rows: Tensor) -> DeviceReduction:
    """Estimate the reduction of a matrix from some rows that are read in full, and a sample."""
    rows = rows[-(len(table) // 2 or 1) :].sort().values
    # A repeated index is replaced and not dropped, since the host must know how many there are.
    rows = torch.where(_is_first(rows), rows, torch.arange(len(rows), device=rows.device))
    sample = elements.take(table, elements.positions(stream, update_positions, table.numel()))
    return reductions.reduce_strata(stream, table[rows].view(-1), sample, table.numel())


def flat_reals(values: Tensor) -> Tensor:
    """Return a weight as a real vector of the same norm, with a complex number as its two parts."""
    reals = torch.view_as_real(values.resolve_conj()) if values.is_complex() else values
    return reals.reshape(-1)


def norm_between(earlier: Tensor, later: Tensor) -> Tensor:
    """Return the norm of the change between two sketches, or NaN if an element went bad."""
    gap = later - earlier
    return torch.where(gap[-1] > 0, torch.nan, gap[:-1].norm())


def sketch(stream: DeviceStream, flat: Tensor) -> Tensor:
    """Return ``SKETCH`` randomly signed sums of the finite elements, and a count of the others."""
    real = widest_real(flat.device)
    table = elements.positions(stream, _sign_table).unfold(0, SKETCH, 1)
    starts = elements.positions(stream, _sign_starts, -(-len(flat) // SKETCH))
    sums = torch.zeros(SKETCH + 1, dtype=real, device=flat.device)
    for chunk, own in zip(flat.split(_CHUNK), starts.split(_CHUNK // SKETCH), strict=True):
        values = chunk.to(real, copy=True)
        sums[-1] += len(values) - values.isfinite().sum()
        if short := -len(values) % SKETCH:
            values = torch.nn.functional.pad(values, (0, short))
        sums[:-1] += values.nan_to_num_(0, 0, 0).view(-1, SKETCH).mul_(table[own]).sum(0)
    return sums


def _sign_table() -> NDArray[np.float32]:
    """Return the host's table of random signs followed by its negation."""
    return np.concatenate([signs(), -signs()]).astype(np.float32)


def _sign_starts(blocks: int) -> NDArray[np.int64]:
    """Return, for each block of a weight, where its signs start in `_sign_table`."""
    opposite, start = np.divmod(
        (uniform("starts", blocks) * 2 * SIGN_STARTS).astype(np.int64), SIGN_STARTS
    )
    starts: NDArray[np.int64] = start + opposite * len(signs())
    return starts


def _as_runs(flat: Tensor) -> Tensor:
    return flat[: len(flat) // UPDATE_RUN * UPDATE_RUN].view(-1, UPDATE_RUN)


def _run_sizes(flat: Tensor) -> Tensor:
    """Return the sum of the magnitudes in each run of elements."""
    runs = _as_runs(flat)
    # CUDA widens these as it reads them, where other devices would copy all of them first.
    is_narrow = flat.dtype in (torch.float16, torch.bfloat16) and flat.device.type in _WIDENING
    if is_narrow or flat.dtype is torch.float32:
        sizes: Tensor = torch.linalg.vector_norm(runs, 1, 1, dtype=torch.float32)
        return sizes
    chunks = runs.split(_CHUNK // UPDATE_RUN)
    return torch.cat([elements.reals(chunk).abs().sum(1) for chunk in chunks])


def _read(flat: Tensor, runs: Tensor) -> Tensor:
    """Return the elements of these runs, followed by any elements after the last complete run."""
    return torch.cat([_as_runs(flat)[runs].view(-1), flat[len(flat) // UPDATE_RUN * UPDATE_RUN :]])


def difference(after: Tensor, before: Tensor) -> Tensor:
    return elements.widened(after) - elements.widened(before)


def _is_first(ordered: Tensor) -> Tensor:
    """Return a mask of the first occurrence of each value in a sorted vector."""
    return ordered.diff(prepend=ordered[:1] - 1) != 0


def _any_outside(flags: Tensor, rows: Tensor, ordered: Tensor) -> Tensor:
    """Return whether any flagged row is missing from the sorted vector ``ordered``."""
    nearest = ordered[torch.searchsorted(ordered, rows).clamp(max=len(ordered) - 1)]
    return (flags & (nearest != rows)).any()
