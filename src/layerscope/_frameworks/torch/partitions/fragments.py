"""This rank's fragment of a partitioned parameter, and the stand-in that shows it."""

from collections.abc import Callable, Iterator, Mapping
from math import prod
from typing import NamedTuple
from weakref import WeakValueDictionary

from torch import Tensor, nn

_MARK = "_layerscope_span"
# The name under which FSDP1 registers its flat parameter.
_FLAT = "_flat_param"

# By the id of the module's parameter, or else by the id of the module and the parameter's name.
# A fragment keeps those objects alive, and lives only as long as a recording holds it.
_fragments: WeakValueDictionary[int | tuple[int, str], "Fragment"] = WeakValueDictionary()


class Span(NamedTuple):
    """The ``length`` elements from ``start`` of a flattened tensor: part ``part`` of ``parts``."""

    shape: tuple[int, ...]
    start: int
    length: int
    part: int = 0
    parts: int = 1
    # Whether the tensor was flattened row by row.
    in_order: bool = True

    @property
    def first_row(self) -> int | None:
        """Its offset along the first axis, or None unless it consists of whole rows."""
        row = max(prod(self.shape[1:]), 1)
        is_whole = self.in_order and not (self.start % row or self.length % row)
        return self.start // row if is_whole else None

    @property
    def local_shape(self) -> tuple[int, ...]:
        """Its own shape, which is flat unless it consists of whole rows."""
        if self.length == prod(self.shape):
            return self.shape
        if self.first_row is None or not self.shape:
            return (self.length,)
        return self.length // prod(self.shape[1:]), *self.shape[1:]


def span_of(tensor: Tensor) -> Span | None:
    """Return where a stand-in, or a tensor of its optimizer state, lies in the whole."""
    span: Span | None = vars(tensor).get(_MARK)
    return span


class Fragment:
    """The stretch of one parameter that this rank updates, which may be empty.

    Attributes:
        span: Where it lies in the parameter.
        original: The parameter whose ``requires_grad`` says whether it is trained.
        flat: Returns the partition that it lies in, from the element ``offset`` on.
        stand_in: A view of it, as a parameter.
    """

    def __init__(
        self, original: Tensor, span: Span, flat: Callable[[], Tensor], offset: int
    ) -> None:
        self.original, self.span, self.flat, self.offset = original, span, flat, offset
        self._address: int | None = None
        self._holders: list[object] = []
        self.stand_in = nn.Parameter(self.cut(flat()), original.requires_grad)
        vars(self.stand_in)[_MARK] = span

    def replace(self, holder: object, name: str | None = None) -> None:
        """Have the stand-in shown for a parameter, or for the attribute ``name`` of a module."""
        self._holders.append(holder)
        _fragments[id(holder) if name is None else (id(holder), name)] = self

    def hide(self, flat_parameter: Tensor) -> None:
        """Have the flat parameter that this is a fragment of left out of its module's table."""
        self.replace(flat_parameter, _FLAT)

    def cut(self, flat: Tensor, offset: int | None = None) -> Tensor:
        """Return a view of this fragment in any tensor that is laid out like the partition."""
        start = self.offset if offset is None else offset
        view, shape = flat.data, self.span.local_shape
        if view.shape != shape:
            view = view.reshape(-1).narrow(0, start, self.span.length).view(shape)
        vars(view)[_MARK] = self.span
        return view

    def follow(self) -> None:
        """Catch up with a partition that has moved, and with freezing."""
        flat = self.flat()
        if flat.data_ptr() != self._address and flat.numel() >= self.offset + self.span.length:
            self._address, self.stand_in.data = flat.data_ptr(), self.cut(flat)
        if self.stand_in.requires_grad != self.original.requires_grad:
            self.stand_in.requires_grad = self.original.requires_grad

    def release(self) -> None:
        """Let go of the partition's memory, until the next `follow`."""
        self._address, self.stand_in.data = None, self.stand_in.new_empty(0)


class FragmentTable(Mapping[str, nn.Parameter | None]):
    """A live view of a module's own parameters, which shows stand-ins for the partitioned ones."""

    def __init__(self, table: dict[str, nn.Parameter | None], own: dict[str, Fragment]) -> None:
        self._table, self.fragments = table, own

    def __getitem__(self, key: str) -> nn.Parameter | None:
        if fragment := self.fragments.get(key):
            return fragment.stand_in
        # ZeRO 3's own `__getitem__` gathers the parameter from the other ranks.
        return dict.__getitem__(self._table, key)

    def __iter__(self) -> Iterator[str]:
        yield from self.fragments
        yield from (key for key in self._table if key not in self.fragments and key != _FLAT)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def fragment_tables(
    tables: Mapping[int, dict[str, nn.Parameter | None]],
) -> dict[int, FragmentTable]:
    """Return views of those modules' tables that have fragments. Both are by the module's id."""
    found: dict[int, dict[str, Fragment]] = {}
    for key, fragment in list(_fragments.items()):
        if isinstance(key, tuple) and key[0] in tables:
            found.setdefault(key[0], {})[key[1]] = fragment
    for identity, table in tables.items():
        for name, parameter in dict.items(table):
            if known := _fragments.get(id(parameter)):
                found.setdefault(identity, {})[name] = known
            elif name == _FLAT and _fragments.get((id(parameter), _FLAT)):
                found.setdefault(identity, {})
    return {identity: FragmentTable(tables[identity], own) for identity, own in found.items()}


def any_fragments() -> bool:
    """Tell whether any parameter of the process has a stand-in."""
    return bool(_fragments)
