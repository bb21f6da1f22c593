"""Reads and writes TensorFlow checkpoints, through TensorFlow."""

import glob
import importlib
import os
import re
import sys
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np

from layerscope._errors import NotFoundError, StorageError, UnsupportedError, UsageError
from layerscope._files.checks import (
    check_expansion,
    check_fits,
    checked_info,
    damaged,
    reporting_damage,
)
from layerscope._files.keras_names import VariableRecord
from layerscope._files.source import STRAY_BYTES, Array, TensorSource, dtype_named, keys_by_name
from layerscope._util.optional import import_optional

_GRAPH = "_CHECKPOINTABLE_OBJECT_GRAPH"
_VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
# A path that says only where a variable was in a model's list of them.
_POSITION = re.compile(r"(.*/)?_?(all_|trainable_|non_trainable_)?variables/\d+")
_UNNAMED = ("", "Variable")
_WRITABLE = {
    *("bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"),
    *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    *("float8_e4m3fn", "float8_e5m2"),
}


class CheckpointSource(TensorSource):
    """The tensors of a TensorFlow checkpoint.

    ``path`` is the checkpoint's index, or the one file of TensorFlow's oldest format.

    Attributes:
        records: What an object checkpoint says of each tensor. A place is the number of its object.
        objects: Each object's children, as their numbers by name. The first object is the root.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        prefix = str(path.absolute()).removesuffix(".index")
        data = [Path(file) for file in glob.glob(f"{glob.escape(prefix)}.data-*-of-*")]
        if path.suffix == ".index" and not data:
            raise NotFoundError(f"{path} has no {path.stem}.data-* file beside it. Copy that too.")
        self._depend_on(path, *data)
        self._tf = import_tensorflow()
        with reporting_damage(self._path, self._tf.errors.OpError, LookupError):
            self._reader = self._tf.train.load_checkpoint(prefix)
            shapes = self._reader.get_variable_to_shape_map()
            dtypes = self._reader.get_variable_to_dtype_map()
            nodes = self._object_graph() if _GRAPH in shapes else []
        variables = {
            attribute.checkpoint_key: (number, attribute.full_name)
            for number, node in enumerate(nodes)
            for attribute in node.attributes
        }
        uses = Counter(name for _, name in variables.values())
        variable_names = {
            key: name
            for key, (_, name) in variables.items()
            if uses[name] == 1 and name not in _UNNAMED
        }
        stored, skipped, unread = {}, {}, {}
        for key in sorted(shapes.keys() - {_GRAPH}):
            if dtypes[key].name == "string":
                skipped[key] = "of type string"
            elif (dtype := dtype_named(dtypes[key].name)) is None:
                unread[key.removesuffix(_VALUE)] = f"its dtype {dtypes[key].name} is not supported"
            else:
                stored[key] = checked_info(shapes[key], dtype, key, path)
        claimed = sum(info.nbytes for info in stored.values())
        held = sum(file.stat().st_size for file in data or [path])
        if data and claimed > held:
            raise damaged(path, f"its tensors claim {claimed:,} bytes, and its data has {held:,}")
        check_expansion(held, claimed, path)
        if data and not unread:
            text = sum(map(self._text_bytes, shapes.keys() - stored.keys()))
            if (stray := held - claimed - text) > 0:
                unread[STRAY_BYTES] = f"{stray:,} bytes of its data belong to no tensor"

        names = _readable_names(list(stored), variable_names)
        self._keys = {name: key for key, name in names.items()}
        self.objects = [{c.local_name: c.node_id for c in node.children} for node in nodes]
        self.records = {names[key]: _record(*variables[key]) for key in stored if key in variables}
        aliases = {
            alias: name
            for key, name in names.items()
            for alias in (key, variable_names.get(key, key))
            if alias not in self._keys
        }
        infos = {names[key]: stored[key] for key in stored}
        super().__init__(str(path), infos, aliases, skipped, unread)

    def _read(self, name: str) -> Array:
        check_fits(self.info(name).nbytes, name, self._path)
        with reporting_damage(self._path, self._tf.errors.OpError, LookupError):
            return np.asarray(self._reader.get_tensor(self._keys[name]))

    def _text_bytes(self, key: str) -> int:
        """Return the stored size of a tensor of strings: their lengths, a checksum and the text.

        See `WriteStringTensor` in TensorFlow's tensor_bundle.cc.
        """
        with reporting_damage(self._path, self._tf.errors.OpError, LookupError):
            lengths = map(len, np.asarray(self._reader.get_tensor(key), object).flat)
        return 4 + sum(length + max(1, -(-length.bit_length() // 7)) for length in lengths)

    def _object_graph(self) -> list[Any]:
        graphs = importlib.import_module("tensorflow.core.protobuf.trackable_object_graph_pb2")
        return list(graphs.TrackableObjectGraph.FromString(self._reader.get_tensor(_GRAPH)).nodes)


def _record(number: int, full_name: str) -> VariableRecord:
    *scope, variable = full_name.split("/")
    return VariableRecord(str(number), tuple(scope), None if variable in _UNNAMED else variable)


def write_checkpoint(source: TensorSource, index: Path) -> None:
    """Write tensors as a name-based checkpoint: the index, and a data file beside it."""
    for name in source:
        if (dtype := source.info(name).dtype).name not in _WRITABLE:
            raise UnsupportedError(f"TensorFlow cannot hold {name!r}, of {dtype}. Use .npz.")
        if not name or name.startswith("\0") or name == _GRAPH:
            raise UsageError(f"TensorFlow reserves the name {name!r}. Rename that tensor.")
    if not source:
        raise UsageError("A TensorFlow checkpoint needs at least one tensor.")
    tf = import_tensorflow()
    names = list(source)
    try:
        with tf.init_scope(), tf.device("CPU:0"):
            saving = tf.raw_ops.SaveV2(
                prefix=str(index.absolute().with_suffix("")),
                tensor_names=names,
                shape_and_slices=[""] * len(names),
                tensors=[tf.constant(source[name]) for name in names],
            )
            if not tf.executing_eagerly():
                with tf.compat.v1.Session() as session:
                    session.run(saving)
    except tf.errors.OpError as error:
        raise StorageError(f"TensorFlow could not write {index.name}: {error.message}") from error


def _readable_names(keys: list[str], variable_names: dict[str, str]) -> dict[str, str]:
    """Return a short name for each of a checkpoint's keys.

    An object's path is preferred to its variable's name, which changes from one build to the next.
    """
    names = {}
    for key in keys:
        path = key.removesuffix(_VALUE)
        names[key] = variable_names.get(key, path) if _POSITION.fullmatch(path) else path
    return {key: name for name, key in keys_by_name(names).items()}


def import_tensorflow() -> Any:
    """Import TensorFlow quietly.

    Its first notices ignore every logging setting, so the standard error is closed off meanwhile.
    """
    if "tensorflow" in sys.modules or "TF_CPP_MIN_LOG_LEVEL" in os.environ:
        return import_optional("tensorflow", "tensorflow", "TensorFlow checkpoints")
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"
    stderr = os.dup(2)
    try:
        with open(os.devnull, "wb") as nowhere:
            os.dup2(nowhere.fileno(), 2)
        return import_optional("tensorflow", "tensorflow", "TensorFlow checkpoints")
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        del os.environ["TF_CPP_MIN_LOG_LEVEL"]
