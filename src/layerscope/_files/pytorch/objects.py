"""Tells the parts of an unbuilt object, under the names that its ``state_dict`` would give them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from layerscope._files.pytorch.tensors import Stored
from layerscope._files.pytorch.unpickler import Global, Unbuilt, attributes_in

# Calls that take bytes, in which there is a date, a number or code.
_SETTINGS = (
    *("datetime.", "cloudpickle.cloudpickle._builtin_type", "dill._dill._create_code"),
    *("numpy.core.multiarray.scalar", "numpy._core.multiarray.scalar", "numpy.dtype"),
)
_MODULE_TABLES = ("_parameters", "_buffers", "_modules")
# Where `_ConvNd.__getstate__` in torch/ao/nn/quantized/modules/conv.py puts its tensors.
_QUANTISED_CONV = {"weight": 10, "bias": 11, "scale": 12, "zero_point": 13}
# The quantised layers' numbers that their state dicts hold as tensors.
_QUANTISED_NUMBERS = {"scale": np.float32, "zero_point": np.int64}


class Parts(NamedTuple):
    """A value's parts with their keys. A part whose key is None takes its holder's name.

    Attributes:
        own: Those that a state dict would have, or would look into.
        others: All the rest.
        is_module: Whether the rest may repeat the former, as an LSTM's list of its weights does.
    """

    own: Sequence[tuple[Any, Any]] = ()
    others: Sequence[tuple[Any, Any]] = ()
    is_module: bool = False


def type_name(value: Any) -> str:
    """Return what a value is, in a word."""
    return value.name if isinstance(value, Unbuilt | Global) else type(value).__name__


def is_setting(value: Any) -> bool:
    """Tell whether a value is known to hold no tensor, though it may hold bytes."""
    return isinstance(value, Unbuilt) and value.name.startswith(_SETTINGS)


def open_object(value: Unbuilt) -> Parts:
    """Return all that an object was pickled with."""
    if is_setting(value):
        return Parts()
    state, members = value.state, attributes_in(value.state)
    # A named tuple has only arguments, which are then its items.
    given: list[tuple[Any, Any]] = [("args" if value.entries else None, value.args)]
    given += [(None, value.entries)]
    if value.name in ("torch.ScriptObject", "_io.BytesIO"):
        # The rest of the state is a class's name, or a position.
        return Parts(others=[(None, state[0])])
    is_quantised = "torch." in value.name and ".quantized." in value.name
    if is_quantised and "Conv" in value.name and isinstance(state, tuple) and len(state) == 15:
        members = {name: state[place] for name, place in _QUANTISED_CONV.items()}
        return Parts(list((members | _quantised_numbers(members)).items()))
    if members is None:
        return Parts(others=[*given, ("state" if value.args or value.entries else None, state)])
    if is_quantised:
        members = members | _quantised_numbers(members)
    if value.name.startswith("__torch__."):
        own = {key: part for key, part in members.items() if isinstance(part, Unbuilt | Stored)}
    elif all(isinstance(members.get(table), dict) for table in _MODULE_TABLES):
        own = {key: part for table in _MODULE_TABLES for key, part in members[table].items()}
        own |= {key: part for key, part in members.items() if isinstance(part, Stored)}
        members = {key: part for key, part in members.items() if key not in _MODULE_TABLES}
    else:
        return Parts(others=[*given, (None, _optimizer_state(members) or members)])
    rest = {key: part for key, part in members.items() if own.get(key) is not part}
    # The mode in which a module happened to be saved is no part of it.
    if isinstance(rest.get("training"), bool):
        del rest["training"]
    return Parts(list(own.items()), [*given, (None, rest)], is_module=True)


def _quantised_numbers(members: dict[Any, Any]) -> dict[str, Stored]:
    return {
        name: Stored.of(np.array(members[name], dtype), object())
        for name, dtype in _QUANTISED_NUMBERS.items()
        if isinstance(members.get(name), int | float)
    }


def _optimizer_state(members: dict[Any, Any]) -> dict[Any, Any] | None:
    """Number an optimizer's state by its parameters' places, where it is keyed by them."""
    match members:
        case {"state": dict(state), "param_groups": list(groups)} if all(
            isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups
        ):
            parameters = (parameter for group in groups for parameter in group["params"])
            places = {id(parameter): place for place, parameter in enumerate(parameters)}
            return members | {"state": {places.get(id(key), key): state[key] for key in state}}
    return None
