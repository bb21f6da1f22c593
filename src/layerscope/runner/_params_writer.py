"""Writes params as YAML that reads back as the same values, here and with ``yaml.safe_load``.

The reader guesses what people mean, so it takes ``"no"`` for False and ``version: 2`` for text. A
value that it would misread is written with its YAML tag, which it obeys.
"""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from layerscope._util.config import YAML_TAG, escape_odd_spaces
from layerscope._util.output_files import replacing
from layerscope.runner._settings import plain_params, typed_key, typed_params

# PyYAML writes out only a tag that it would not infer, so a tag to write gets this prefix.
_WRITTEN = "written:"


class _Dumper(yaml.SafeDumper):
    """A YAML writer that tags the values which the params' reader would change."""

    def ignore_aliases(self, data: Any) -> bool:
        return True

    def prepare_tag(self, tag: str) -> str:
        return str(super().prepare_tag(tag.removeprefix(_WRITTEN)))

    def node_of(self, value: Any, path: str = "", is_key: bool = False) -> Any:
        """Return the YAML node of a value, which ``typed_params`` will find at this path."""
        if isinstance(value, dict | set):
            pairs = []
            for key, member in (
                value.items() if isinstance(value, dict) else dict.fromkeys(value).items()
            ):
                key_node = self.node_of(key, is_key=True)
                # The reader would take 1 beside "1" for a key that is given twice.
                if not isinstance(key, str) and str(key) in value:
                    _write_tag(key_node)
                pairs.append((key_node, self.node_of(member, f"{path}.{key}")))
            kind = "map" if isinstance(value, dict) else "set"
            return yaml.MappingNode(YAML_TAG + kind, pairs, flow_style=False)
        if isinstance(value, list | tuple):
            members = [self.node_of(member, path, is_key) for member in value]
            sequence = yaml.SequenceNode(YAML_TAG + "seq", members, flow_style=False)
            return _write_tag(sequence) if isinstance(value, tuple) else sequence
        node: Any = self.represent_data(value)
        if isinstance(value, str) and not value.isprintable():
            node.style = '"'  # The only style that has escapes.
        read = typed_key(node.value) if is_key else typed_params(node.value, path)
        return node if value is None or repr(read) == repr(value) else _write_tag(node)


def _write_tag(node: Any) -> Any:
    node.tag = _WRITTEN + node.tag.removeprefix(_WRITTEN)
    return node


def write_params(params: Mapping[str, Any], path: Path) -> None:
    """Write params as a YAML file, atomically."""
    node = _Dumper(io.StringIO()).node_of(plain_params(params))
    text = yaml.serialize(node, Dumper=_Dumper, allow_unicode=True, width=2**31)
    with replacing(path, make_folder=True) as file:
        file.write(escape_odd_spaces(text).encode())
