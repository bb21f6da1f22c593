"""The one unpickler for PyTorch's files. It imports nothing and calls nothing that a pickle names.

A call in `_ALLOWED` gives a plain container or value. Any other is only noted, as an `Unbuilt`.
`pickle.Unpickler` would not do even with its `find_class` replaced: a few forged bytes make it
allocate gigabytes for its memo, or hash a tuple that never ends.
"""

import pickletools
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from types import SimpleNamespace
from typing import IO, Any

_MAX_KEY_PARTS = 1000
# A compressed pickle may hold this many instructions, and so many more for each stored byte.
_INSTRUCTIONS, _INSTRUCTIONS_PER_BYTE = 100_000, 20


@dataclass(frozen=True, slots=True, repr=False)
class Global:
    """A class, function or constant that a pickle names, such as ``torch.float32``."""

    name: str

    def __repr__(self) -> str:
        return self.name


@dataclass(eq=False, slots=True, repr=False)
class Unbuilt:
    """An object that a pickle describes.

    Attributes:
        name: The full name of the class or function that would make it.
        args: That call's arguments.
        state: What its ``__setstate__`` would get.
        entries: Its items if it is a mapping or a sequence, and its call's keyword arguments.
    """

    name: str
    args: tuple[Any, ...]
    state: Any = None
    entries: dict[Any, Any] = field(default_factory=dict)

    @property
    def attributes(self) -> dict[Any, Any]:
        """Its attributes, as far as its state has the usual form."""
        return attributes_in(self.state) or {}


class Dictionary(dict[Any, Any]):
    """Stands for a subclass of ``dict``, which can have a state beside its items."""

    state: Any = None


def attributes_in(state: Any) -> dict[Any, Any] | None:
    """Return the attributes and slots in an object's state, or None if it has a form of its own."""
    match state:
        case dict():
            return state
        case tuple((dict() | None as usual, dict() as slots)):
            return (usual or {}) | slots
    return None


def _dictionary(*args: Any) -> Dictionary:
    # A `defaultdict` is given its factory, a `Counter` a dict, and Python 2's `OrderedDict` pairs.
    given = args[0] if args and isinstance(args[0], dict | list) else ()
    made = Dictionary()
    _set_items(made, given.items() if isinstance(given, dict) else given)
    return made


def _same(value: Any, *_: Any) -> Any:
    return value


def _bytes(value: Any = b"", *_: Any) -> bytes:
    if not isinstance(value, str | bytes):
        raise TypeError("its bytes are not bytes")
    return value.encode("latin-1") if isinstance(value, str) else value


_DICTIONARIES = (
    *(f"collections.{name}" for name in ("OrderedDict", "defaultdict", "Counter")),
    "builtins.dict",
    "lightning.fabric.utilities.data.AttributeDict",
    "lightning.pytorch.utilities.parsing.AttributeDict",
    "lightning_fabric.utilities.data.AttributeDict",
    "pytorch_lightning.utilities.parsing.AttributeDict",
)
_LISTS = ("build_intlist", "build_tensorlist", "build_doublelist", "build_boollist")
_ALLOWED: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_DICTIONARIES, _dictionary),
    **{f"torch.jit._pickle.{name}": _same for name in (*_LISTS, "restore_type_tag")},
    **dict.fromkeys(("_codecs.encode", "builtins.bytes", "builtins.bytearray"), _bytes),
    "torch.Size": _same,
    "torch.serialization._get_layout": lambda name: Global(_text(name)),
    "torch.device": lambda kind, *index: Global(
        ":".join([_text(kind), *map("{:d}".format, index)])
    ),
    "builtins.complex": lambda real, imaginary: complex(real, imaginary),
}
_OLD_MODULES = {"__builtin__": "builtins", "copy_reg": "copyreg"}
_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_TUPLES = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"),
    *("UNICODE", "BINUNICODE", "BINUNICODE8", "SHORT_BINUNICODE"),
    *("BINBYTES", "BINBYTES8", "SHORT_BINBYTES"),
}


def unpickle(file: IO[bytes], stored_bytes: int, persistent: Callable[[Any], Any]) -> Any:
    """Read one pickle from a file, in which it takes at most ``stored_bytes``.

    ``persistent`` resolves a reference to something outside the pickle, such as a storage. A
    damaged pickle raises Python's plain errors, which `archives.reading` turns into ours.
    """
    stack: list[Any] = []
    outer: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    most = _INSTRUCTIONS + _INSTRUCTIONS_PER_BYTE * stored_bytes
    # Given a file with `tell`, `genops` would call that for each instruction.
    stream: Any = SimpleNamespace(read=file.read, readline=file.readline)
    instructions: Iterable[tuple[Any, Any, Any]] = islice(pickletools.genops(stream), most)
    for opcode, argument, _ in instructions:
        code = opcode.name
        if code in _LITERALS:
            stack.append(argument)
        elif code in ("BINPUT", "LONG_BINPUT", "PUT", "MEMOIZE"):
            memo[len(memo) if argument is None else argument] = stack[-1]
        elif code in ("BINGET", "LONG_BINGET", "GET"):
            stack.append(memo[argument])
        elif code == "MARK":
            outer.append(stack)
            stack = []
        elif code in _CONSTANTS:
            stack.append(_CONSTANTS[code])
        elif code in _TUPLES:
            stack.append(tuple([stack.pop() for _ in range(_TUPLES[code])][::-1]))
        elif code in ("BINPERSID", "PERSID"):
            stack.append(persistent(stack.pop() if argument is None else argument))
        elif code == "STOP":
            return stack.pop()
        elif pickletools.markobject in opcode.stack_before or (code == "POP" and not stack):
            marked, stack = stack, outer.pop()
            _run_marked(code, argument, marked, stack)
        else:
            _run(code, argument, stack)
    raise ValueError(f"its pickle expands to over {most:,} instructions")


def _run_marked(code: str, argument: Any, marked: list[Any], stack: list[Any]) -> None:
    """Carry out an instruction that takes all the values since the last mark."""
    match code:
        case "TUPLE":
            stack.append(tuple(marked))
        case "LIST":
            stack.append(marked)
        case "FROZENSET":
            stack.append(Unbuilt("builtins.frozenset", (marked,)))
        case "DICT" | "SETITEMS":
            if code == "DICT":
                stack.append({})
            _set_items(stack[-1], zip(marked[::2], marked[1::2], strict=True))
        case "APPENDS":
            _append(stack[-1], marked)
        case "ADDITEMS":
            _append(stack[-1].args[0], marked)
        case "INST":
            stack.append(_call(_global(*argument.split(" ", 1)), tuple(marked)))
        case "OBJ":
            stack.append(_call(marked[0], tuple(marked[1:])))


def _run(code: str, argument: Any, stack: list[Any]) -> None:
    """Carry out any other instruction."""
    match code:
        case "REDUCE" | "NEWOBJ":
            args = stack.pop()
            stack[-1] = _call(stack[-1], args)
        case "NEWOBJ_EX":
            keywords, args = stack.pop(), stack.pop()
            stack[-1] = _call(stack[-1], args)
            _set_items(stack[-1], keywords.items())
        case "BUILD":
            state = stack.pop()
            if not isinstance(stack[-1], Unbuilt | Dictionary):
                raise ValueError("its pickle gives a state to a plain value")
            stack[-1].state = state
        case "GLOBAL":
            stack.append(_global(*argument.split(" ", 1)))
        case "STACK_GLOBAL":
            name = stack.pop()
            stack[-1] = _global(_text(stack[-1]), _text(name))
        case "EXT1" | "EXT2" | "EXT4":
            stack.append(Global(f"extension {argument}"))
        case "EMPTY_DICT":
            stack.append({})
        case "EMPTY_LIST":
            stack.append([])
        case "EMPTY_SET":
            stack.append(Unbuilt("builtins.set", ([],)))
        case "SETITEM":
            value, key = stack.pop(), stack.pop()
            _set_items(stack[-1], [(key, value)])
        case "APPEND":
            value = stack.pop()
            _append(stack[-1], [value])
        case "STRING" | "BINSTRING" | "SHORT_BINSTRING":
            # Python 2 has one type for text and bytes. This way, either can be had back.
            stack.append(argument.encode("latin-1").decode(errors="surrogateescape"))
        case "BYTEARRAY8":
            stack.append(bytes(argument))
        case "POP":
            stack.pop()
        case "DUP":
            stack.append(stack[-1])
        case "PROTO" | "FRAME" | "READONLY_BUFFER":
            pass
        case _:
            raise ValueError(f"its pickle needs data from outside the file ({code})")


def _global(module: str, name: str) -> Global:
    return Global(f"{_OLD_MODULES.get(module, module):.200}.{name:.200}")


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError("a name in its pickle is not text")
    return value


def _call(callee: Any, args: Any) -> Any:
    if not isinstance(args, tuple):
        raise TypeError("a call in its pickle has no arguments")
    if not isinstance(callee, Global):
        return Unbuilt("object", (callee, *args))
    if callee.name == "copyreg._reconstructor":  # Protocols 0 and 1 make every instance so.
        return Unbuilt(args[0].name, () if args[2] is None else (args[2],))
    if allowed := _ALLOWED.get(callee.name):
        return allowed(*args)
    return Unbuilt(callee.name, args)


def _append(target: Any, values: list[Any]) -> None:
    if isinstance(target, Unbuilt):
        target.entries.update(enumerate(values, len(target.entries)))
    else:
        target.extend(values)


def _set_items(target: Any, pairs: Iterable[Any]) -> None:
    entries = target.entries if isinstance(target, Unbuilt) else target
    for key, value in pairs:
        if isinstance(key, tuple):
            parts = [key]
            for part in parts:
                parts += part if isinstance(part, tuple) else ()
                if len(parts) > _MAX_KEY_PARTS:
                    raise ValueError(f"a key in its pickle has over {_MAX_KEY_PARTS:,} parts")
        entries[key] = value
