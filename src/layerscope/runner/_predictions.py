"""Writes predictions as npz files that NumPy can read without pickle."""

import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from layerscope._errors import UnsupportedError, UsageError
from layerscope._files.source import Array
from layerscope._util.output_files import replacing

FOLDER = "predict"
_FILE_BYTES = 1 << 28


def write_batches(batches: Iterable[Any], folder: Path) -> list[str]:
    """Write batches of outputs in order, and return the paths of the files.

    A new file begins when the shapes change, or the current one has reached 256 MiB.
    """
    files = []
    for number, group in enumerate(_groups(map(named_arrays, batches))):
        if number == 0:
            for old in folder.glob("outputs_*.npz"):
                if re.fullmatch(r"outputs_[0-9]{5,}", old.stem):
                    old.unlink()
        files.append(folder / (f"outputs_{number:05}.npz" if number else "outputs.npz"))
        joined = {name: np.concatenate([batch[name] for batch in group]) for name in group[0]}
        write_arrays(joined, files[-1])
    return [str(file) for file in files]


def stacked(examples: Iterable[Any], name: str = "") -> dict[str, Array]:
    """Stack the outputs of single examples along a new first axis, one array for each name.

    An output whose shape varies is stored as a ragged tensor is: its values, and its rows' lengths.
    """
    rows = [row._asdict() if hasattr(row, "_asdict") else row for row in examples]
    are_tuples = all(isinstance(row, tuple) and len(row) == len(rows[0]) for row in rows)
    if are_tuples and not all(np.isscalar(part) for row in rows for part in row):
        name, rows = name or "outputs", [dict(enumerate(row)) for row in rows]
    if rows and all(isinstance(row, Mapping) and row.keys() == rows[0].keys() for row in rows):
        found: dict[str, Array] = {}
        for key in rows[0]:
            found |= stacked([row[key] for row in rows], f"{name}.{key}" if name else str(key))
        return found
    if (regular := _regular(rows, name) if rows else {}) is not None:
        return regular
    name, lengths = name or "outputs", list[Array]()
    while True:
        if not all(map(_is_sequence, rows)):
            raise UsageError(
                f"The predictions differ in the keys or the number of axes of {name!r}. "
                "Give every example the same ones, or save them apart."
            )
        rows = [row.numpy() if hasattr(row, "numpy") else row for row in rows]
        lengths.append(np.array([len(row) for row in rows], np.int64))
        if (values := _joined(rows, f"{name}.values")) is not None:
            return values | named_arrays({"row_lengths": lengths}, name)
        rows = [part for row in rows for part in row]


def _regular(rows: list[Any], name: str) -> dict[str, Array] | None:
    """Return the rows stacked, or None unless they all have the same names and shapes."""
    if any(hasattr(row, "nested_row_lengths") for row in rows):
        return None
    arrays = [named_arrays(row, name) for row in rows]
    forms = [{key: array.shape for key, array in row.items()} for row in arrays]
    if any(form != forms[0] for form in forms):
        return None
    return {key: np.stack([row[key] for row in arrays]) for key in arrays[0]}


def _joined(rows: list[Any], name: str) -> dict[str, Array] | None:
    """Return sequences joined end to end, or None if their members differ in shape."""
    # An empty list has neither a dtype nor the other axes.
    filled = [row for row in rows if len(row)]
    if filled and all(isinstance(part, Mapping) for row in filled for part in row):
        return stacked([part for row in filled for part in row], name)
    try:
        arrays = [np.asarray(row) for row in filled] or [np.zeros(0)]
        if any(array.dtype.hasobject and _is_sequence(array.flat[0]) for array in arrays):
            return None
        joined = np.concatenate(arrays)
    except ValueError:
        return None
    return named_arrays(joined, name)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or len(getattr(value, "shape", ())) > 0


def write_arrays(arrays: Mapping[str, Array], path: Path) -> None:
    """Write arrays as an npz file. Unlike ``layerscope.save``, this takes text too."""
    with replacing(path, make_folder=True) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


def named_arrays(value: Any, name: str = "") -> dict[str, Array]:
    """Return nested outputs as arrays, by their keys joined with dots, or else as "outputs"."""
    if value is None:
        return {}
    value = value._asdict() if hasattr(value, "_asdict") else value
    if isinstance(value, list | tuple) and not all(map(np.isscalar, value)):
        name, value = name or "outputs", dict(enumerate(value))
    if isinstance(value, Mapping):
        found: dict[str, Array] = {}
        for key, member in value.items():
            found |= named_arrays(member, f"{name}.{key}" if name else str(key))
        return found
    if hasattr(value, "nested_row_lengths"):  # A ragged tensor.
        parts = {"values": value.flat_values, "row_lengths": value.nested_row_lengths()}
        return named_arrays(parts, name or "outputs")
    array = np.asarray(value)
    if array.dtype.hasobject:
        if not all(isinstance(item, bytes | str) for item in array.flat):
            raise UnsupportedError(f"The prediction {name!r} holds neither numbers nor text.")
        array = np.array(array.tolist())
    # NumPy has no name for bfloat16 or float8.
    return {name or "outputs": array.astype(np.float32) if array.dtype.kind == "V" else array}


def _groups(batches: Iterable[dict[str, Array]]) -> Iterator[list[dict[str, Array]]]:
    """Yield the runs of consecutive batches that go into one file."""
    group: list[dict[str, Array]] = []
    size, shapes = 0, None
    for batch in batches:
        these = {name: array.shape[1:] for name, array in batch.items()}
        if group and (these != shapes or size >= _FILE_BYTES):
            yield group
            group, size = [], 0
        group.append({name: np.atleast_1d(array) for name, array in batch.items()})
        size, shapes = size + sum(array.nbytes for array in batch.values()), these
    if group:
        yield group
