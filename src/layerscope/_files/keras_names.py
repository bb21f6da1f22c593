"""Gives the datasets of a Keras file the names that its variables have in a run.

Layers are named as the file records them. Keras 3 only numbers a layer's variables, so their names
come from the layer's config or class. Where neither settles it, the number stays.
"""

import re
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

_STATISTICS = ("moving_mean", "moving_variance")
_FLOAT8 = tuple(
    f"{of}_{what}"
    for of in ("inputs", "kernel", "outputs_grad")
    for what in ("scale", "amax_history")
)
_INT4 = ("kernel_scale", "zero_point", "g_idx")
# The names of a layer's variables in order, by its class in snake case. Only those lists are here
# that the count of variables tells apart.
_VARIABLES: dict[str, list[tuple[str, ...]]] = {
    r".*dense|conv\dd(_transpose)?|depthwise_conv\dd": [("kernel",), ("kernel", "bias")],
    r"(einsum_)?dense": [("kernel", *_FLOAT8), ("kernel", "bias", *_FLOAT8)],
    r"separable_conv\dd": [
        ("depthwise_kernel", "pointwise_kernel"),
        ("depthwise_kernel", "pointwise_kernel", "bias"),
    ],
    r".*cell": [("kernel", "recurrent_kernel"), ("kernel", "recurrent_kernel", "bias")],
    r"embedding": [("embeddings",)],
    r"batch_normalization": [_STATISTICS, ("gamma", "beta", *_STATISTICS)],
    r"(layer|group)_normalization": [("gamma", "beta")],
    r"rms_normalization": [("scale",)],
    r"normalization": [("mean", "variance", "count")],
    r"p_re_lu": [("alpha",)],
}
# The same, for layers whose first variable is of int8.
_QUANTISED: dict[str, list[tuple[str, ...]]] = {
    r".*dense": [
        ("kernel", *bias, *rest) for bias in ((), ("bias",)) for rest in (_INT4[:1], _INT4)
    ],
    r"embedding": [
        ("embeddings", "embeddings_scale"),
        ("embeddings", "embeddings_scale", "embeddings_zero", "g_idx"),
    ],
}
# The group in which an older file keeps the variables that belong to no layer.
TOP_LEVEL = "top_level_model_weights"


class VariableRecord(NamedTuple):
    """What a file itself says of one variable.

    Attributes:
        place: Where the variable lies, in terms that a model can work out for its own variables.
        layers: The recorded names of the layers around it, outermost first. Some may be left out.
        variable: Its own name, if that is recorded.
    """

    place: str
    layers: tuple[str, ...] = ()
    variable: str | None = None


class DatasetName(NamedTuple):
    """A dataset's name and record. ``guessed`` says that a layer's name stands for its position."""

    name: str
    record: VariableRecord
    guessed: bool = False


def snake_case(name: str) -> str:
    """Spell a class's name as Keras does in a file's groups, and in a layer's default name."""
    words = re.sub(r"(?<=.)(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])", "_", re.sub(r"\W", "", name))
    return words.lower()


def numbered(name: str, seen: Counter[str]) -> str:
    """Return ``name`` at its first use, and then ``name_1``, ``name_2`` and so on."""
    seen[name] += 1
    return name if seen[name] == 1 else f"{name}_{seen[name] - 1}"


class DatasetNames:
    """Names the datasets of one file, or of all its shards.

    ``groups`` has each group's attributes and ``dtypes`` each dataset's type, by their paths.
    ``config`` is the model's, where the file has one.
    """

    def __init__(
        self,
        groups: Mapping[str, Mapping[str, Any]],
        dtypes: Mapping[str, np.dtype[Any]],
        config: Any,
    ) -> None:
        self._groups, self._dtypes = groups, dtypes
        self._configs = dict(_layer_configs(config, ""))
        self._counts = Counter(key.rpartition("/")[0] for key in dtypes)
        self._listed = dict(self._listed_names())
        self.is_legacy = bool(self._listed)

    def of(self, key: str) -> DatasetName:
        """Turn a key such as ``layers/dense/vars/0`` into a name such as ``dense/kernel``."""
        if key in self._listed:
            return self._listed[key]
        *owner, last = key.split("/")
        if owner[-1:] != ["vars"]:
            return DatasetName(key, VariableRecord(key))
        if owner[0] == "optimizer":
            return DatasetName("/".join([*owner[:-1], last]), VariableRecord(key))
        layers, recorded, guessed = [], [], False
        for depth in range(1, len(owner)):
            group = "/".join(owner[:depth])
            # Groups without variables of their own are the lists that hold layers.
            if (attributes := self._groups.get(f"{group}/vars")) is None:
                continue
            name = attributes.get("name", self._settings(group).get("name"))
            layers.append(owner[depth - 1] if name is None else _text(name))
            if name is not None:
                recorded.append(layers[-1])
            elif depth > 1 and "/".join([*owner[: depth - 1], "vars"]) not in self._groups:
                guessed = True
        group = "/".join(owner[:-1])
        certain = self._configured_names(group).get(last)
        # A group is named for its layer's class or attribute; a layer, by default, for its class.
        clues = [owner[-2], layers[-1]] if layers else []
        variable = certain or self._usual_names(group, clues).get(last, last)
        record = VariableRecord(key, tuple(recorded), certain)
        return DatasetName("/".join([*layers, variable]), record, guessed)

    def _settings(self, group: str) -> Mapping[str, Any]:
        settings: Mapping[str, Any] = self._configs.get(group, {}).get("config", {})
        return settings

    def _configured_names(self, group: str) -> dict[str, str]:
        """Return the variables of a normalisation by position, which its options decide."""
        kind, settings = self._configs.get(group, {}).get("class_name"), self._settings(group)
        if kind not in ("BatchNormalization", "LayerNormalization", "GroupNormalization"):
            return {}
        rms = bool(settings.get("rms_scaling"))
        names = ["gamma"] * bool(settings.get("scale", True) or rms)
        names += ["beta"] * bool(settings.get("center", True) and not rms)
        names += _STATISTICS * (kind == "BatchNormalization")
        return self._by_position(group, [tuple(names)])

    def _usual_names(self, group: str, clues: list[str]) -> dict[str, str]:
        first = self._dtypes.get(f"{group}/vars/0", np.dtype(float))
        table = _QUANTISED if first == np.int8 else {} if first.kind in "iu" else _VARIABLES
        choices = [
            names
            for pattern, lists in table.items()
            if any(re.fullmatch(rf"({pattern})(_\d+)?", clue) for clue in clues)
            for names in lists
        ]
        return self._by_position(group, choices)

    def _by_position(self, group: str, choices: list[tuple[str, ...]]) -> dict[str, str]:
        fitting = (names for names in choices if len(names) == self._counts[f"{group}/vars"])
        return {str(at): name for at, name in enumerate(next(fitting, ()))}

    def _listed_names(self) -> Iterator[tuple[str, DatasetName]]:
        """Name the datasets of an older file, which lists its layers and each one's variables."""
        nested = {
            self._settings(group).get("name")
            for group in self._configs
            if "layers" in self._settings(group)
        }
        for root in self._groups:
            if not (layers := self._list(root, "layer_names")) and root != "model_weights":
                continue
            number = 0
            for layer in (*layers, TOP_LEVEL):
                group = f"{root}/{layer}".lstrip("/")
                paths = self._list(group, "weight_names")
                place = layer if layer == TOP_LEVEL else number
                number += bool(paths)
                scopes = {path.rpartition("/")[0] for path in paths}
                for at, path in enumerate(paths):
                    *scope, variable = path.removesuffix(":0").split("/")
                    owners = _owners(layer, scope, layer in nested)
                    # Keras 1 put the layer's name into the variable's.
                    is_whole = not scope and variable.startswith(f"{layer}_")
                    name = variable if is_whole else "/".join([*owners, variable])
                    recorded = tuple(owners if len(scopes) > 1 else owners[:1])
                    record = VariableRecord(f"{place}/{at}", recorded, variable)
                    yield f"{group}/{path}", DatasetName(name, record)
        for at, path in enumerate(self._list("optimizer_weights", "weight_names")):
            named = DatasetName(path.removesuffix(":0"), VariableRecord(f"optimizer/{at}"))
            yield f"optimizer_weights/{path}", named

    def _list(self, group: str, name: str) -> list[str]:
        """Read a list of names. Keras splits a long one into ``name0``, ``name1`` and so on."""
        attributes = self._groups.get(group, {})
        parts = (part for part in attributes if re.fullmatch(rf"{name}\d*", part))
        ordered = sorted(parts, key=lambda part: (len(part), part))
        return [_text(item) for part in ordered for item in np.ravel(attributes[part])]


def _owners(layer: str, scope: list[str], is_model: bool) -> list[str]:
    """Return the layers around a variable that an older file lists for ``layer``.

    The scope is where the variable was created. It may have the names of outer models, lack that of
    a nested one, or number the layer differently (tensorflow/tensorflow#19836).
    """
    if layer == TOP_LEVEL:
        return []
    own = layer.split("/")
    stems = [[re.sub(r"(_\d+)+$", "", part) for part in parts] for parts in (own, scope)]
    for wanted, within in [(own, scope)] if is_model else [(own, scope), stems]:
        for start in range(len(scope)):
            if within[start : start + len(own)] == wanted:
                return [layer, *scope[start + len(own) :]]
    return [layer, *scope]


def _layer_configs(layer: Any, group: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield the config of a model and of the layers in it, each with its group in the file."""
    if not (isinstance(layer, dict) and isinstance(settings := layer.get("config"), dict)):
        return
    if isinstance(settings.get("name", ""), str):
        yield group.rstrip("/"), layer
    seen: Counter[str] = Counter()
    for child in settings["layers"] if isinstance(settings.get("layers"), list) else ():
        if isinstance(child, dict):
            kind = snake_case(str(child.get("class_name")).rpartition(">")[2])
            yield from _layer_configs(child, f"{group}layers/{numbered(kind, seen)}/")
    if layer.get("class_name") == "TimeDistributed":
        yield from _layer_configs(settings.get("layer"), f"{group}layer/")


def _text(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
