"""Parses an ONNX file without loading its weights.

The onnx library reads a file whole. So each large ``raw_data`` is first replaced by a reference to
its place in the file, in the form that ONNX has for external data.
"""

from pathlib import Path
from typing import Any

from layerscope._files.checks import damaged, reporting_damage
from layerscope._files.cursor import Cursor
from layerscope._util.optional import import_optional

# The location of data that lies in the model's own file.
OWN_FILE = ""
_LARGE_BYTES = 1024
_MAX_DEPTH = 100
# Protobuf's wire types, and the sizes of those that have a fixed one.
_VARINT, _SIZED = 0, 2
_FIXED = {1: 8, 5: 4}


def onnx_library() -> Any:
    """Import onnx, or say how to install it."""
    return import_optional("onnx", "onnx", "ONNX files")


def is_onnx(head: bytes) -> bool:
    """Look for the version of the format, followed by another field of a model."""
    return len(head) > 2 and head[0] == 8 and 3 <= head[1] < 64 and head[2] in b'\x12\x1a"(2:B'


def parse_model(path: Path) -> Any:
    """Return a file's ``ModelProto``."""
    model = onnx_library().ModelProto()
    faults = import_optional("google.protobuf.message", "onnx", "ONNX files").DecodeError
    with path.open("rb") as file, reporting_damage(path, faults):
        cursor = Cursor(file, path, "<")
        model.ParseFromString(_without_values(cursor, cursor.size, model.DESCRIPTOR, 0))
    # Protobuf has no mark for its end, but these come after the graph.
    if not (model.HasField("graph") and model.opset_import):
        raise damaged(path, "it lacks its graph or its list of operator sets")
    return model


def _without_values(cursor: Cursor, end: int, message: Any, depth: int) -> bytes:
    """Copy the message that ends at ``end``, with references in place of its large values."""
    if depth > _MAX_DEPTH:
        raise damaged(cursor.path, "its graphs are nested too deeply")
    copy, references, is_external = bytearray(), [], False
    while cursor.at < end:
        tag = _varint(cursor)
        field, wire = message.fields_by_number.get(tag >> 3), tag & 7
        name = field.full_name if field else ""
        is_external |= name == "onnx.TensorProto.external_data"
        if wire == _VARINT:
            copy += _encoded(tag) + _encoded(_varint(cursor))
        elif wire in _FIXED:
            copy += _encoded(tag) + cursor.take(_FIXED[wire])
        elif wire != _SIZED or tag < 8:
            raise damaged(cursor.path, f"byte {cursor.at:,} is not protobuf")
        else:
            cursor.need(length := _varint(cursor))
            if length >= _LARGE_BYTES and name == "onnx.TensorProto.raw_data":
                references.append(_reference(cursor.at, length))
                cursor.skip(length)
                continue
            if length >= _LARGE_BYTES and field and field.message_type:
                body = _without_values(cursor, cursor.at + length, field.message_type, depth + 1)
            else:
                body = cursor.take(length)
            copy += _encoded(tag) + _encoded(len(body)) + body
    if cursor.at != end or len(references) + is_external > 1:
        raise damaged(cursor.path, f"the entry before byte {end:,} is malformed")
    return b"".join([copy, *references])


def _reference(offset: int, length: int) -> bytes:
    tensor = onnx_library().TensorProto(data_location="EXTERNAL")
    for key, value in (("location", OWN_FILE), ("offset", offset), ("length", length)):
        tensor.external_data.add(key=key, value=str(value))
    return bytes(tensor.SerializeToString())


def _varint(cursor: Cursor) -> int:
    value = 0
    for shift in range(0, 70, 7):
        byte = cursor.take(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise damaged(cursor.path, f"byte {cursor.at:,} is not protobuf")


def _encoded(value: int) -> bytes:
    digits = bytearray()
    while value >= 0x80:
        digits.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*digits, value])
