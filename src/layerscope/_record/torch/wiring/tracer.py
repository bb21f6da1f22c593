"""Notes the operations of one PyTorch step as a graph, each with its layer and its source line.

It holds no tensor of the training, only weak references and small samples.
"""

import sys
import weakref
from collections.abc import Callable, Iterable, Mapping
from linecache import getline
from math import prod
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from layerscope._frameworks.torch import internals
from layerscope._frameworks.torch.memory import UnreadableError, dtype_name, is_dense
from layerscope._frameworks.torch.quantised import Quantised, quantised, real_form
from layerscope._frameworks.torch.structure import Slot, Structure
from layerscope._frameworks.torch.trees import tensors_in
from layerscope._record.boundary import GUARDED_CODE
from layerscope._record.wiring.operations import Operation
from layerscope._record.wiring.source_lines import is_users, line_name

_MOST_OPERATIONS = 10_000
_MOST_RESULTS = 16
_MODULE_GLOBALS = vars(nn.modules.module)
# Each quantised weight's fingerprint and sample, so that a later trace need not decode it again.
_DECODED: weakref.WeakKeyDictionary[Slot, tuple[object, Any]] = weakref.WeakKeyDictionary()

_SYNONYMS = {
    **dict.fromkeys(("truediv", "true_divide", "divide"), "div"),
    "multiply": "mul",
    "subtract": "sub",
    "negative": "neg",
    "clip": "clamp",
    "mm": "matmul",
    "bmm": "matmul",
    "concat": "cat",
    "linalg_norm": "norm",
    "linalg_vector_norm": "norm",
    "radd": "add",
    "rmul": "mul",
    "rtruediv": "rdiv",
    "special_expit": "sigmoid",
    "iadd": "add",
    "isub": "sub",
    "imul": "mul",
    "itruediv": "div",
    "idiv": "div",
    "forward": "attention_layer",
}
# These turn a tensor into something else, and so end its gradient.
_READS = frozenset({"item", "numpy", "tolist", "__float__", "__array__"})
# Only these operations' plain arguments are kept. Others, as of `torch.tensor`, may be user's data.
_WITH_NUMBERS = frozenset(
    {"add", "sub", "rsub", "mul", "div", "rdiv", "pow", "clamp", "clamp_min", "masked_fill"}
    | {"where", "transpose", "permute", "topk", "triu", "tril", "eq", "ne"}
)
_SETTINGS = frozenset(
    {"reduction", "ignore_index", "label_smoothing", "log_target", "training", "p", "dropout_p"}
    | {"is_causal", "scale", "momentum", "eps", "min", "max", "diagonal", "keepdim"}
)
# By operation, the position of its axis among the arguments.
_AXES = {
    **dict.fromkeys(("softmax", "log_softmax", "mean", "sum", "std", "var", "logsumexp"), 1),
    **dict.fromkeys(("max", "min", "amax", "argmax", "argmin", "cumsum", "unsqueeze"), 1),
    "cat": 1,
    "stack": 1,
    "gather": 1,
    "topk": 2,
}

# A call as it can be made again: the function, its arguments, and whether gradients were on.
Call = tuple[Any, tuple[Any, ...], dict[str, Any], bool]


class Tracer:
    """Builds the graph of the operations that a `ReportingMode` reports.

    Args:
        structure: The watched models, which give layers and parameters their names.
        sample: Returns what to keep of a result, or None.
        on_outside: Called with each operation outside the layers, its place, and its call.

    Attributes:
        operations: The graph so far.
        samples: What ``sample`` returned, by the operation's place.
        held: The ids of the parameters that an optimizer holds, which the caller may fill in.
    """

    def __init__(
        self,
        structure: Structure,
        sample: Callable[[Tensor], Any],
        on_outside: Callable[[list[int], Call], None] | None = None,
        skips_hooks: bool = True,
    ) -> None:
        self.operations: list[Operation] = []
        self.samples: dict[int, Any] = {}
        self.held: set[int] = set()
        self._structure, self._sample, self._on_outside = structure, sample, on_outside
        self._skips_hooks = skips_hooks
        # By the id of a tensor, or of a float that was read from one: itself, and its operation.
        self._tensors: dict[int, tuple[Callable[[], Any], int]] = {}
        self._floats: dict[int, tuple[float, int]] = {}
        # The addresses of quantised weights' codes, views of which pass for ordinary tensors.
        self._codes: set[int] = set()

    @property
    def is_full(self) -> bool:
        return len(self.operations) >= _MOST_OPERATIONS

    def place_of(self, tensor: Tensor) -> int | None:
        """Return the place of the operation that made a tensor's present value, if it is known."""
        reference, place = self._tensors.get(id(tensor), (None, None))
        return place if reference is not None and reference() is tensor else None

    def add_call(self, layer: str, inputs: Mapping[str, Tensor]) -> None:
        """Mark the tensors that the user's code has given to a model."""
        for name, tensor in inputs.items():
            place = self.place_of(tensor)
            sources = [] if place is None else [place]
            self._add({"op": "input", "name": name, "model": layer, "in": sources}, tensor)

    def add_output(self, layer: str, outputs: Iterable[Tensor]) -> list[int]:
        """Mark the tensors that a model has returned, and return their places."""
        return [
            self._add({"op": "output", "model": layer, "in": [self._source(tensor)]}, tensor)
            for tensor in outputs
        ]

    def add_backward(self, losses: Iterable[Tensor], line: str | None) -> None:
        for loss in losses:
            self._add({"op": "backward", "at": line, "in": [self._source(loss)]}, None)

    def add(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        """Add one call of a PyTorch function, unless it makes no tensor or is the recorder's."""
        name = getattr(func, "__name__", "")
        if isinstance(result, Tensor):
            results = [result]
        elif name == "__setitem__":
            results = [args[0]]
        elif isinstance(result, tuple | list) and not isinstance(result, torch.Size):
            results = [] if name == "tolist" else tensors_in(result)[:_MOST_RESULTS]
        else:
            results = []
        if not (results or name in _READS) or self.is_full or internals.in_function_transform():
            return
        is_in_place = name.endswith("_") and not name.endswith("__")
        if args and result is args[0] and not (is_in_place or "drop" in name or "__i" in name):
            return  # A conversion that had nothing to do.
        if (where := self._locate(sys._getframe(1), name)) is None:
            return
        name = (func.__self__.__name__ if name == "__get__" else name).strip("_")
        name = _SYNONYMS.get(name, name)
        sources = self._sources(args, kwargs, where)
        operation = {"op": name, "in": sources, **where, **_settings(name, args, kwargs)}
        if not torch.is_grad_enabled():
            operation["custom" if internals.in_custom_function() else "no_grad"] = True
        if self._on_outside and "layer" not in where and results:
            places = list(range(len(self.operations), len(self.operations) + len(results)))
            self._on_outside(places, (func, args, kwargs, torch.is_grad_enabled()))
        for number, tensor in enumerate(results):
            self._add(operation | ({"result": number} if number else {}), tensor)
        if not results:
            self._floats[id(result)] = (
                result if isinstance(result, float) else 0.0,
                len(self.operations),
            )
            self._add(operation, None)

    def _add(self, operation: Operation, tensor: Tensor | None) -> int:
        place = len(self.operations)
        self.operations.append(operation)
        if tensor is None or nn.parameter.is_lazy(tensor):
            return place
        slot, dtype = self._structure.parameters.get(id(tensor)), tensor.dtype
        owner = slot.layers[0].module if slot else None
        if found := quantised(tensor, owner):
            shape, dtype = real_form(tensor, owner)
            operation["shape"] = list(shape)
        elif not tensor.is_nested:
            operation["shape"] = list(tensor.shape)
        if dtype is not torch.float32:
            operation["dtype"] = dtype_name(dtype)
        if tensor.requires_grad:
            operation["grad"] = True
        # `torch.utils.swap_tensors` refuses a parameter that has a weak reference.
        self._tensors[id(tensor)] = (lambda: tensor) if slot else weakref.ref(tensor), place
        # One number that came from outside could be an example's own.
        is_telling = (
            not operation["in"]
            and not tensor.requires_grad
            and prod(operation.get("shape", ())) < 2
        )
        if found:
            self._codes |= _address(tensor)
            sample = self._sample_decoded(found, slot) if slot else None
        elif is_telling or (self._codes and _address(tensor) & self._codes):
            sample = None
        else:
            sample = self._sample(tensor)
        if sample is not None:
            self.samples[place] = sample
        return place

    def _sample_decoded(self, weight: Quantised, slot: Slot) -> Any:
        fingerprint, sample = _DECODED.get(slot, (None, None))
        if fingerprint == (present := weight.fingerprint()):
            return sample
        # A selective checkpoint counts operations, and a subclass's cannot be hidden from it.
        if internals.dispatch_modes():
            return None
        try:
            sample = self._sample(weight.values())
        except UnreadableError:
            sample = None
        _DECODED[slot] = present, sample
        return sample

    def _sources(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], where: Operation
    ) -> list[int]:
        """Return the places of a call's tensors, and of its numbers that were read from tensors."""
        sources = []
        for argument in (*args, *kwargs.values()):
            for item in argument[:256] if isinstance(argument, list | tuple) else (argument,):
                if isinstance(item, Tensor):
                    sources.append(self._source(item, where.get("layer")))
                elif (read := self._floats.get(id(item))) and read[0] is item:
                    sources.append(read[1])
        return sources

    def _source(self, tensor: Tensor, layer: str | None = None) -> int:
        """Return a tensor's place, after adding it if it comes from before the trace."""
        place, stand_in = self.place_of(tensor), self._structure.tables.stand_in_for(tensor)
        # FSDP1 computes its layers' weights, as views of a flat parameter.
        if place is not None and (stand_in is None or self.operations[place]["op"] == "parameter"):
            # A custom function's result gets its gradient only after its last operation.
            if tensor.requires_grad and self.operations[place].get("custom"):
                self.operations[place]["grad"] = True
            return place
        operation: Operation = {"op": "constant", "in": []}
        if slot := self._structure.parameters.get(id(tensor if stand_in is None else stand_in)):
            operation |= {"op": "parameter", "name": slot.names[0], "owner": slot.layers[0].path}
        elif slot := self._structure.buffers.get(id(tensor)):
            operation |= {"op": "buffer", "name": slot.names[0]}
        elif tensor.requires_grad and tensor.is_leaf:
            operation["op"] = "parameter" if isinstance(tensor, nn.Parameter) else "leaf"
            operation |= {"held": True} if id(tensor) in self.held else {}
            if layer is not None and (holder := self._holder(tensor, layer)):
                operation["holder"] = holder
        return self._add(operation | ({} if layer is None else {"layer": layer}), tensor)

    def _holder(self, tensor: Tensor, layer: str) -> dict[str, str] | None:
        """Return the attribute of a layer that holds a tensor without registering it, if any."""
        module = next(one.module for one in self._structure.layers.values() if one.path == layer)
        for key, value in vars(module).items():
            if not key.startswith("_") and _contains(value, tensor):
                return {"attribute": key, "type": type(value).__name__}
        return None

    def _locate(self, frame: FrameType | None, name: str) -> Operation | None:
        """Return a call's source line and its innermost watched layer, or None if it is ours."""
        where: Operation = {}
        # The mode's own listener is guarded too.
        guards = 0
        while frame is not None and not ("at" in where and "layer" in where):
            if frame.f_code is GUARDED_CODE:
                guards += 1
                if self._skips_hooks and guards > 1:
                    return None
            elif frame.f_globals is _MODULE_GLOBALS:
                layer = self._structure.layers.get(id(frame.f_locals.get("self")))
                if layer is not None:
                    where.setdefault("layer", layer.path)
            elif "at" not in where and is_users(frame):
                where["at"] = line_name(frame.f_code.co_filename, frame.f_lineno)
                # PyTorch fills in the default, so only the line shows that it was asked for.
                if "dropout" in name and "training=True" in getline(
                    frame.f_code.co_filename, frame.f_lineno
                ):
                    where["always"] = True
            frame = frame.f_back
        return where


def _address(tensor: Tensor) -> set[int]:
    """Return the address of a tensor's storage, or an empty set if it has none of its own."""
    has_memory = is_dense(tensor) and not internals.has_own_dispatch(tensor)
    return {tensor.untyped_storage().data_ptr()} - {0} if has_memory else set()


def _contains(value: Any, tensor: Tensor, depth: int = 0) -> bool:
    if isinstance(value, nn.Module):
        return any(parameter is tensor for parameter in value.parameters())
    if isinstance(value, list | tuple | dict) and depth < 3:
        items = value.values() if isinstance(value, dict) else value
        return any(_contains(item, tensor, depth + 1) for item in items)
    return value is tensor


def _settings(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Operation:
    """Return the plain arguments of a call that say what it does."""
    found: Operation = {
        key: value
        for key, value in kwargs.items()
        if key in _SETTINGS and isinstance(value, int | float | str)
    }
    if name in _WITH_NUMBERS:
        numbers = [item for item in args if isinstance(item, int | float)]
        found["numbers"] = [min(max(number, -1e38), 1e38) for number in numbers if number == number]
    if name == "getitem":
        index = args[1] if isinstance(args[1], tuple) else args[1:]
        found |= {"new_axis": True} if any(item is None for item in index) else {}
    axis = kwargs.get("dim", kwargs.get("axis"))
    if axis is None and len(args) > _AXES.get(name, len(args)):
        axis = args[_AXES[name]]
    if args and isinstance(args[0], Tensor):
        if axis is None and name in ("softmax", "log_softmax"):
            # What PyTorch picks: see `_get_softmax_dim` in torch/nn/functional.py.
            axis = 0 if args[0].ndim in (0, 1, 3) else 1
        if type(axis) is int and axis < 0:
            axis += args[0].ndim + (name == "unsqueeze")
    return found | ({"axis": axis} if type(axis) is int else {})
