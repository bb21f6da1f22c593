"""What must hold for every format, so that `compare` never passes files that differ.

A format is one row, in the test file of its reader:

    @for_formats(Format("npz", write_npz, NUMPY_DTYPES))
    def test_no_false_pass(check, format, tmp_path):
        check(format, tmp_path)
"""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import ml_dtypes
import numpy as np
import pytest

import layerscope

FLOATS = ("float16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMPY_DTYPES = (*FLOATS, *INTEGERS, "bool", "complex64")


class Format(NamedTuple):
    """One format under test.

    `write(tensors, folder)` saves a dict of NumPy arrays in an empty folder, with the format's own
    library, and returns the path to compare. There is one tensor for each dtype, or for each of the
    shapes if those are more. `spare` has globs for the files that may be cut short with no loss,
    and `cuts` is the number of lengths to which each other file is cut.
    """

    name: str
    write: Callable[[dict[str, np.ndarray], Path], Path]
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...] = ((3, 5), (7,), (), (2, 3, 4))
    spare: tuple[str, ...] = ()
    cuts: int = 40


def for_formats(*formats):
    """Run a test with each `check` below and each `format`."""
    checks = (unchanged_passes, one_changed_element_fails, truncated_never_passes)
    cases = [pytest.param(c, f, id=f"{f.name}-{c.__name__}") for f in formats for c in checks]
    return pytest.mark.parametrize(("check", "format"), cases)


def unchanged_passes(format, folder):
    tensors = _tensors(format)
    result = layerscope.compare(*(_write(format, tensors, folder / side) for side in "ab"))
    assert result.passed, result
    assert set(result.table["status"]) == {"identical"}
    assert result.table["count"].sum() >= sum(array.size for array in tensors.values())


def one_changed_element_fails(format, folder):
    tensors, random = _tensors(format), np.random.default_rng(1)
    original = _write(format, tensors, folder / "original")
    for number, (name, array) in enumerate(tensors.items()):
        # A reader that is off by one loses an end.
        index = (array.size - 1, random.integers(array.size), 0)[number % 3]
        changed = _write(format, tensors | {name: _changed(array, index)}, folder / name)
        sides = (changed, original) if number % 2 else (original, changed)
        result = layerscope.compare(*sides)
        assert "different" in set(result.table["status"]), (name, index, result)
        assert not result.passed


def truncated_never_passes(format, folder):
    tensors, random = _tensors(format), np.random.default_rng(2)
    original, cut = (_write(format, tensors, folder / side) for side in ("original", "cut"))
    files = sorted(file for file in (folder / "cut").rglob("*") if file.is_file())
    for file in (file for file in files if not any(map(file.match, format.spare))):
        whole = file.read_bytes()
        # JSON loses nothing with its last newline.
        size = len(whole.rstrip() if file.suffix == ".json" else whole)
        lengths = {0, size - 1, *random.permutation(size)[: format.cuts]} if size else ()
        for length in sorted(lengths):
            file.write_bytes(whole[:length])
            try:
                passed = layerscope.compare(cut, original).passed
            except layerscope.LayerscopeError:
                passed = False
            assert not passed, f"{file.name} passed with {length} of its {size} bytes"
        file.write_bytes(whole)


def _write(format, tensors, folder):
    folder.mkdir()
    return format.write(dict(tensors), folder)


def _tensors(format):
    random, tensors = np.random.default_rng(0), {}
    for number in range(max(len(format.dtypes), len(format.shapes))):
        name = format.dtypes[number % len(format.dtypes)]
        dtype = np.dtype(getattr(ml_dtypes, name, name))
        shape = format.shapes[number % len(format.shapes)]
        if dtype.kind in "iu":
            values = random.integers(np.iinfo(dtype).max, size=shape, dtype=dtype)
        elif dtype.kind == "b" or "int" in name:
            values = random.integers(2, size=shape)
        else:
            values = random.uniform(0.5, 1, shape)
        tensors[f"t{number:02}"] = np.asarray(values).astype(dtype)
    return tensors


def _changed(array, index):
    """Change one element by little more than the limits in docs/compare.md allow."""
    changed = array.copy()
    flat = changed.reshape(-1)
    if array.dtype.kind == "b" or "int" in array.dtype.name:
        flat[index] = int(flat[index]) ^ 1
    elif array.itemsize == 1:
        flat.view(np.uint8)[index] += 1
    else:
        steps = {"float64": 1e-9, "complex128": 1e-9, "float32": 6e-4, "complex64": 6e-4}
        flat[index] = flat[index].item() + (steps | {"float16": 0.25}).get(array.dtype.name, 3)
    return changed
