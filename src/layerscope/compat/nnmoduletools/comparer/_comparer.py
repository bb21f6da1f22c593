"""``NPZComparer`` and its helpers, whose verdicts and reports come from ``layerscope.compare``."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

import layerscope
from layerscope.compat._bridge import TensorSource, as_source, errors, is_tensor, pair_names
from layerscope.compat.nnmoduletools._combined_source import CombinedSource, lazy_tensor
from layerscope.compat.nnmoduletools.comparer import _elements
from layerscope.compat.nnmoduletools.comparer._elements import ChannelGrid

if TYPE_CHECKING:
    from layerscope import Comparison

Names = str | Iterable[str] | None
_Path = str | os.PathLike[str]
_WORST_ELEMENTS = 10
# The levels of `verbose`.
_QUIET, _TABLE, _FAILED_ELEMENTS, _FAILED_PLOTS, _ALL_PLOTS = range(5)


class NPZWrapper(Mapping[str, NDArray[Any]]):
    """A read-only mapping of arrays by name: one side of a comparison.

    Args:
        npz: A tensor file, a dict of arrays, or a single array, which is named ``darray``.
        role: What printed messages call this side.

    Examples:
        >>> import numpy as np
        >>> from layerscope.compat.nnmoduletools import NPZWrapper
        >>> NPZWrapper({"logits": np.zeros((2, 3))}).info()
        tensor='logits', #shape (2, 3)
    """

    def __init__(self, npz: Any, role: str = "darray") -> None:
        self.role = role
        if isinstance(npz, NPZWrapper):
            npz = npz._source
        self._source: TensorSource = as_source({"darray": npz} if is_tensor(npz) else npz)

    def info(self, tensor: Names = None) -> None:
        """Print the names and shapes of tensors.

        Args:
            tensor: A name, a list of names, or None for all.
        """
        for name in _as_list(tensor, self):
            print(f"tensor={name!r}, #shape {self._source.info(name).shape}")

    def __getitem__(self, name: str) -> NDArray[Any]:
        return self._source[name]

    def __contains__(self, name: object) -> bool:
        return name in self._source

    def __iter__(self) -> Iterator[str]:
        return iter(self._source)

    def __len__(self) -> int:
        return len(self._source)


class NPZComparer:
    """A comparison of two sets of tensors, which it can judge, plot and list.

    Args:
        target: The tensors to check: a tensor file, a dict or an array.
        ref: The reference, in any of the same forms.
        allow_reshape: Whether a target with the right number of elements is read in its reference's
            shape.

    Examples:
        >>> import numpy as np
        >>> from layerscope.compat.nnmoduletools import NPZComparer
        >>> ref = {"a": np.arange(4.0), "b": np.arange(4.0)}
        >>> comparer = NPZComparer({"a": ref["a"], "b": -ref["b"]}, ref)
        >>> comparer.compare(tolerance=(0.99, 0.9), verbose=0, get_failed=True)
        (False, ['b'])
    """

    def __init__(self, target: Any, ref: Any, allow_reshape: bool = True) -> None:
        self.target, self.ref = NPZWrapper(target, "Target"), NPZWrapper(ref, "Ref")
        ours, theirs = self.target._source, self.ref._source
        self._matching = pair_names(ours, theirs)
        # The target's name for each tensor of the reference that has a partner of its size.
        self._common: dict[str, str] = {}
        shapes = {}
        for own, name in self._matching.pairs:
            have, want = ours.info(own), theirs.info(name)
            if have.shape != want.shape and allow_reshape and have.size == want.size:
                shapes[own] = want.shape
            if have.shape == want.shape or own in shapes:
                self._common[name] = own
        self._notes = [f"read {own!r} in the reference's shape, {shapes[own]}" for own in shapes]
        if shapes:
            parts = {own: lazy_tensor(ours, own, shapes.get(own)) for own in ours}
            ours = CombinedSource(ours.description, parts, ours.unread)
        self._shaped = ours
        self._plotted: dict[str, Any] = {}

    @property
    def keys(self) -> list[str]:
        """The names of the tensors that both sides have, with the same size."""
        return list(self._common)

    def info(self, tensor: Names = None, show_isolated: bool = False) -> None:
        """Print the names and shapes of the tensors that both sides have.

        Args:
            tensor: A name, a list of names, or None for all.
            show_isolated: Whether to list the tensors without a partner too.
        """
        if tensor is None:
            print(
                f"Target tensors: {len(self.target)}, Ref tensors: {len(self.ref)}, "
                f"Common tensors: {len(self._common)}, "
                f"Unmatched tensors: {len(self._matching.pairs) - len(self._common)}"
            )
        self.ref.info(self._chosen(tensor))
        if tensor is None and show_isolated:
            for side, common in (
                (self.target, set(self._common.values())),
                (self.ref, self._common),
            ):
                if alone := [name for name in side if name not in common]:
                    print(f"Isolated {side.role.lower()} tensors:")
                    side.info(alone)

    def compare(
        self,
        tolerance: Any = (-1.0, -1.0),
        tensor: Names = None,
        verbose: int = 1,
        summary: bool = False,
        get_failed: bool = False,
    ) -> bool | tuple[bool, list[str]]:
        """Check that every tensor is similar enough to its reference.

        Args:
            tolerance: The lowest cosine similarity and the lowest Euclidean similarity that pass.
            tensor: A name, a list of names, or None for all.
            verbose: 0 prints nothing, 1 a table, and 2 also the worst elements of each failure.
            summary: Whether to print only the verdict.
            get_failed: Whether to return the names of the failures too.

        Returns:
            Whether all passed, or with ``get_failed`` a pair of that and the names that failed.
        """
        result = self._compare(tolerance, tensor, verbose, summary)
        failed = list(result.table["name"][~result.table["passed"]])
        return (result.passed, failed) if get_failed else result.passed

    def report(
        self,
        tensor: Names = None,
        tolerance: Any = (0.99, 0.90),
        abs_tol: float = 1e-8,
        rel_tol: float = 1e-3,
        verbose: int = 3,
        summary: bool = False,
        output_dir: _Path = "compare_report",
        output_fn: _Path = "compare_report.md",
        title: str = "",
    ) -> bool:
        """Compare the tensors, and write a report with heatmaps.

        Args:
            tensor: A name, a list of names, or None for all.
            tolerance: The lowest cosine similarity and the lowest Euclidean similarity that pass.
            abs_tol: The absolute error of an element that the heatmaps leave out.
            rel_tol: The error, relative to the reference, that they also leave out.
            verbose: 0 writes and prints nothing, 1 gives the table, 2 adds the worst elements, 3
                heatmaps of the failures, and 4 heatmaps of all.
            summary: Whether to print only the verdict.
            output_dir: The report's folder.
            output_fn: The report's name, ending in ``.md`` or ``.html``.
            title: A line to put at the top of the report's notes.

        Returns:
            Whether all tensors passed.
        """
        from layerscope import Comparison
        from layerscope.compat._bridge import local_path, write_report

        limits = _elements.element_tolerance(abs_tol, rel_tol)
        result = self._compare(tolerance, tensor, verbose, summary)
        if verbose > _QUIET:
            path = local_path(output_dir, "output_dir") / local_path(output_fn, "output_fn")
            path = path if path.suffix.lower() in (".md", ".html") else Path(f"{path}.md")

            def arrays(name: str) -> _elements.Pair | None:
                pair = result._arrays(name)
                return pair and _elements.without_tolerated(pair, limits)

            notes = [*filter(None, [title]), *result.notes]
            sides = {"target": result.target, "reference": result.reference}
            write_report(
                Comparison(result.table, result.first_divergence, notes, arrays=arrays, **sides),
                path,
                draw_failed=verbose >= _FAILED_PLOTS,
                draw_passed=verbose >= _ALL_PLOTS,
            )
        return result.passed

    def plot_vs(
        self,
        tensor: Names = None,
        abs_tol: float = 1e-8,
        rel_tol: float = 1e-3,
        figsize: float = 6,
        diffmin: float = -0.1,
        diffmax: float = 0.1,
        zero_point: float | None = 0.0,
        vmin: float | None = None,
        vmax: float | None = None,
        slices: Any = None,
        index: tuple[int, int] | None = None,
        c_columns: int | None = 32,
        resize_hw: Any = None,
        transpose_hw: bool = False,
        mix_axis: Any = None,
        save_fig: bool = False,
        save_dir: _Path | None = None,
        dump: bool = False,
        verbose: bool = False,
        dpi: int = 100,
    ) -> None:
        """Plot the target, the reference and their difference, each as a grid of channels.

        A tensor's last two axes are a channel's height and width.

        Args:
            tensor: A name, a list of names, or None for all.
            abs_tol: The absolute error of an element that the difference leaves out.
            rel_tol: The error, relative to the reference, that it also leaves out.
            figsize: Half of the figure's width, in inches.
            diffmin: Ignored, since the difference scales itself.
            diffmax: Ignored, for the same reason.
            zero_point: Ignored, since colours always centre on zero.
            vmin: The value to which lower ones are clipped.
            vmax: The value to which higher ones are clipped.
            slices: What to take of each axis: an index, a tuple of slice bounds, or -1 for all.
            index: The row and column of a single channel to show.
            c_columns: The number of channels in a row. -1 means all, and None as many as make the
                grid twice as wide as it is high.
            resize_hw: Another shape for a channel: a height, a pair, ``"square"``, ``"rectangle"``
                or ``"auto"``.
            transpose_hw: Whether to swap the height and the width.
            mix_axis: Neighbouring axes to merge into one.
            save_fig: Whether to save each figure as ``NAME_diff.png`` instead of showing it.
            save_dir: The folder for those files.
            dump: Whether to list the elements too, as `dump_vs_plot` does.
            verbose: Whether that list includes the elements within the tolerance.
            dpi: The figure's resolution.
        """
        grid = ChannelGrid(slices, index, c_columns, resize_hw, transpose_hw, mix_axis)
        limits, names = _elements.element_tolerance(abs_tol, rel_tol), self._chosen(tensor)
        self._plotted = {"tensor": names, "abs_tol": abs_tol, "rel_tol": rel_tol}
        self._plotted |= vars(grid)
        for name in names:
            _elements.plot(
                name,
                self._pair(name),
                grid,
                limits,
                bounds=(vmin, vmax),
                figsize=figsize,
                dpi=dpi,
                save_dir=(save_dir or ".") if save_fig else None,
            )
            if dump:
                self.dump_vs_plot(verbose=verbose, tensor=name)

    def plot_vs_auto(
        self,
        tensor: Names = None,
        abs_tol: float | None = None,
        rel_tol: float | None = None,
        figsize: float = 6,
        *,
        c_columns: int | None = None,
        **kwargs: Any,
    ) -> None:
        """Plot as `plot_vs` does, choosing the number of columns automatically.

        Args:
            tensor: A name, a list of names, or None for all.
            abs_tol: The absolute error to leave out. If only one tolerance is given, the other is
                0.
            rel_tol: The relative error to leave out.
            figsize: Half of the figure's width, in inches.
            c_columns: The number of channels in a row, if you want to choose it.
            **kwargs: Other arguments of `plot_vs`.
        """
        limits = (1e-8, 1e-3) if abs_tol is rel_tol is None else (abs_tol or 0, rel_tol or 0)
        self.plot_vs(tensor, *limits, figsize, c_columns=c_columns, **kwargs)

    def dump_vs(
        self,
        tensor: Names = None,
        abs_tol: float = 1e-8,
        rel_tol: float = 1e-3,
        slices: Any = None,
        index: tuple[int, int] | None = None,
        c_columns: int | None = -1,
        resize_hw: Any = None,
        transpose_hw: bool = False,
        mix_axis: Any = None,
        verbose: bool = False,
        top_k: int | None = None,
    ) -> None:
        """Print the elements that exceed a tolerance, with their indices in the whole tensor.

        Args:
            tensor: A name, a list of names, or None for all.
            abs_tol: The absolute error that an element may have.
            rel_tol: The further error that it may have, relative to the reference.
            slices: Which part of the tensor to list, as in `plot_vs`.
            index: The row and column of a single channel to list.
            c_columns: The layout to which ``index`` refers, as in `plot_vs`.
            resize_hw: As in `plot_vs`.
            transpose_hw: As in `plot_vs`.
            mix_axis: As in `plot_vs`.
            verbose: Whether to list the elements within the tolerance too.
            top_k: List only this many, the worst first.
        """
        grid = ChannelGrid(slices, index, c_columns, resize_hw, transpose_hw, mix_axis)
        limits = _elements.element_tolerance(abs_tol, rel_tol)
        for name in self._chosen(tensor):
            pair = self._pair(name)
            print(
                f"tensor={name!r}, #shape {pair[1].shape}, tolerance: abs {abs_tol}, rel {rel_tol}"
            )
            _elements.dump(pair, grid, limits, verbose, top_k)

    def dump_vs_plot(
        self,
        abs_tol: float | None = None,
        rel_tol: float | None = None,
        verbose: bool | None = None,
        top_k: int | None = None,
        **kwargs: Any,
    ) -> None:
        """List the elements of the latest plot, as `dump_vs` does.

        Args:
            abs_tol: The absolute tolerance, or None for the plot's.
            rel_tol: The relative tolerance, or None for the plot's.
            verbose: Whether to list the elements within the tolerance too.
            top_k: List only this many, the worst first.
            **kwargs: Other arguments of `dump_vs`, which override the plot's.
        """
        given = {"abs_tol": abs_tol, "rel_tol": rel_tol, "verbose": verbose, "top_k": top_k}
        kwargs.update({name: value for name, value in given.items() if value is not None})
        self.dump_vs(**self._plotted | kwargs)

    def _compare(self, tolerance: Any, tensor: Names, verbose: int, summary: bool) -> "Comparison":
        """Call ``layerscope.compare``, and print as much of its result as ``verbose`` asks for."""
        from rich.console import Console

        from layerscope.compat._bridge import terminal

        result = layerscope.compare(
            self._shaped, self.ref._source, tolerance=tolerance, names=tensor, worst=_WORST_ELEMENTS
        )
        result.notes += tuple(self._notes)
        if verbose > _QUIET:
            level = terminal.WHOLE_TABLE if verbose == _TABLE else terminal.FAILED_ELEMENTS
            Console(width=120, force_jupyter=False, highlight=False).print(
                terminal.ComparisonView(result, terminal.VERDICT_ONLY if summary else level)
            )
        return result

    def _chosen(self, tensor: Names) -> list[str]:
        """Return the selected names, after checking that both sides have each."""
        names = _as_list(tensor, self._common)
        for name in names:
            if name not in self._common:
                hint = errors.did_you_mean(name, self._common)
                raise errors.NotRecordedError(f"{name!r} is not on both sides in one size.{hint}")
        return names

    def _pair(self, name: str) -> _elements.Pair:
        return self._shaped[self._common[name]], self.ref[name]


def err_comparer(fn: Any) -> NPZComparer:
    """Compare each ``NAME_actual`` in one file with the ``NAME_desired`` beside it.

    Args:
        fn: A tensor file, or a dict of arrays.

    Returns:
        A comparer whose tensors are called ``NAME``.

    Examples:
        >>> import numpy as np
        >>> from layerscope.compat.nnmoduletools import err_comparer
        >>> err_comparer({"out_actual": np.ones(3), "out_desired": np.ones(3)}).keys
        ['out']
    """
    source = as_source(fn)
    target, reference = (
        CombinedSource(
            f"*{suffix} in {source.description}",
            {n.removesuffix(suffix): lazy_tensor(source, n) for n in source if n.endswith(suffix)},
            source.unread,
        )
        for suffix in ("_actual", "_desired")
    )
    return NPZComparer(target, reference)


def model_tpu_comparer(fn: str | os.PathLike[str]) -> NPZComparer:
    """Compare the file ``X_model_Y.npz`` with the reference ``X_tpu_Y.npz``.

    Args:
        fn: The path of either file.

    Returns:
        A comparer of the two.

    Examples:
        >>> import numpy as np
        >>> from layerscope.compat.nnmoduletools import model_tpu_comparer
        >>> for side in ("model", "tpu"):
        ...     np.savez(f"net_{side}_outputs.npz", logits=np.ones(3))
        >>> model_tpu_comparer("net_tpu_outputs.npz").keys
        ['logits']
    """
    path, words = Path(fn), ("_model_", "_tpu_")
    for word in words:
        before, found, after = path.name.rpartition(word)
        if found:
            target, reference = (path.with_name(before + side + after) for side in words)
            return NPZComparer(target, reference)
    raise errors.UsageError(
        f"{path.name!r} has neither _model_ nor _tpu_ in its name. Give both files to NPZComparer."
    )


def _as_list(tensor: Names, everything: Iterable[str]) -> list[str]:
    return [tensor] if isinstance(tensor, str) else list(everything if tensor is None else tensor)
