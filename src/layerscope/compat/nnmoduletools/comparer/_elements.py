"""Draws or lists the elements of a target and its reference, in a layout."""

import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import quote

import numpy as np

from layerscope._errors import UsageError
from layerscope._files.source import Array
from layerscope._text import printable
from layerscope.compat.nnmoduletools.comparer._layout import PADDING, Layout
from layerscope.compat.nnmoduletools.comparer._reporter import report_folder

Pair = tuple[Array, Array]
# The absolute and the relative tolerance of an element.
Limits = tuple[float, float]

_MOST_MARKS = 100


def parse_limits(abs_tol: Any, rel_tol: Any) -> Limits:
    from layerscope._compare.tolerance import parse_tolerance

    parsed = parse_tolerance(None, abs_tol, rel_tol)
    return parsed.atol or 0.0, parsed.rtol


@np.errstate(all="ignore")
def excess(pair: Pair, limits: Limits) -> Array:
    """Return each error as a multiple of what is allowed. An unshared NaN is infinitely wrong."""
    target, reference = _wide(pair)
    share = np.abs(target - reference) / (limits[0] + limits[1] * np.abs(reference))
    same = (target == reference) | (np.isnan(target) & np.isnan(reference))
    return np.where(same, 0, np.where(np.isnan(share), np.inf, share))


def without_tolerated(pair: Pair, limits: Limits) -> Pair:
    """Make the tolerated elements equal, so that a picture of the difference has only the rest."""
    target, reference = _wide(pair)
    return np.where(excess(pair, limits) <= 1, reference, target), reference


@np.errstate(all="ignore")
def dump(pair: Pair, layout: Layout, limits: Limits, verbose: bool, top_k: int | None) -> None:
    """Print the elements past the limits, or with ``verbose`` all: in order, or the worst first."""
    if top_k is not None and top_k < 0:
        raise UsageError(f"The number of elements to list must be 0 or more; got {top_k}.")
    shape = pair[0].shape
    places = layout.places(shape)
    places = np.sort(places[places != PADDING])
    target, reference = _wide((pair[0].reshape(-1)[places], pair[1].reshape(-1)[places]))
    shares, differences = excess((target, reference), limits), target - reference
    relative = np.where(differences == 0, 0, differences / np.abs(reference))
    order = np.arange(len(places))
    if top_k is not None:
        order = np.lexsort((-np.abs(differences), -shares))[:top_k]
    print(f"{'index':>20}", *(f"{t:>15}" for t in ("target", "ref", "abs_diff", "rel_diff")))
    for at in order if verbose else order[shares[order] > 1]:
        index = tuple(map(int, np.unravel_index(places[at], shape)))
        figures = (f"{side[at]:#15.8g}" for side in (target, reference, differences, relative))
        marks = "!" * int(min(shares[at], _MOST_MARKS)) if shares[at] > 1 else ""
        print(f"{index!s:>20} {' '.join(figures)} {marks}".rstrip())


def plot(
    name: str,
    pair: Pair,
    layout: Layout,
    limits: Limits,
    *,
    bounds: tuple[float | None, float | None],
    figsize: float,
    dpi: int,
    save_dir: str | os.PathLike[str] | None,
) -> None:
    """Show the heatmaps, or with ``save_dir`` save them and print a link."""
    from layerscope._view import comparison_report_pictures as pictures
    from layerscope._view.plots.canvas import LITERAL, Plot, shorten

    places = layout.places(pair[0].shape)
    if not places.size:
        print(f"tensor={name!r} has no elements to draw")
        return
    target, reference = (np.where(places == PADDING, 0, s.reshape(-1)[places]) for s in _wide(pair))
    maps = pictures.reduce(*without_tolerated((target, reference), limits))
    sides = pictures.reduce(target, reference).cells[:2]
    low, high = (
        end if at is None else at for at, end in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    maps.cells[:2] = np.where(np.isfinite(sides), sides.clip(low, high), sides)
    figure = Plot((2 * figsize, 0.65 * figsize), dpi or None, layout="constrained")
    pictures.compose(figure, maps, ("target", "ref", "difference past the tolerance"))
    figure.suptitle(f"{shorten(name, 80)} {pair[0].shape}", **LITERAL)
    if save_dir is None:
        from layerscope.compat._pyplot import show

        show(figure)
        return
    link = Path(save_dir, re.sub(r"[^\w().-]", "_", printable(name)) + "_diff.png")
    path = report_folder.get() / link
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
    print(f"![Heatmaps]({quote(link.as_posix())})")


def _wide(pair: Pair) -> Pair:
    dtype = np.complex128 if any(map(np.iscomplexobj, pair)) else np.float64
    return pair[0].astype(dtype, copy=False), pair[1].astype(dtype, copy=False)
