"""Draws a document with Rich: in colour for a terminal, or as plain text."""

import io
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions, JustifyMethod, RenderableType, RenderResult
from rich.padding import Padding
from rich.segment import Segments
from rich.table import Column
from rich.table import Table as Grid
from rich.text import Text

from layerscope._render.document import Block, Document, Facts, Section, Styled, Table
from layerscope._util.text import printable, printable_lines

# The terminal's own colours, which its theme keeps readable on its background.
_STYLES = {"error": "red", "warning": "yellow", "good": "green", "info": "", "dim": "dim"}
# Plain text is not wrapped, since nobody knows how wide its reader's window is.
_UNLIMITED_WIDTH = 1_000_000
GAP = 2
# Columns are dropped until a table's first column, which holds the names, has this much room.
NARROWEST_NAME = 24


@dataclass(frozen=True)
class TerminalView:
    """A document in the form that ``rich.console.Console.print`` takes."""

    document: Document

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        verdict, blocks = self.document.verdict, self.document.blocks
        if verdict:
            yield Text(printable(verdict), f"bold {_STYLES[self.document.tone]}")
            if blocks:
                yield Padding(TerminalView(Document("", blocks)), (0, 0, 0, GAP), expand=False)
            return
        for index, block in enumerate(blocks):
            if index and (_stands_apart(block) or _stands_apart(blocks[index - 1])):
                yield Text()
            yield from _draw(block, console, options)


def as_text(document: Document) -> str:
    """Return a document as plain text, with no colours and no wrapped lines."""
    console = Console(file=io.StringIO(), width=_UNLIMITED_WIDTH, force_jupyter=False)
    lines = console.render_lines(TerminalView(document), pad=False)
    return "\n".join("".join(part.text for part in line).rstrip() for line in lines)


def _stands_apart(block: Block) -> bool:
    """Return whether a block gets an empty line above and below it."""
    return isinstance(block, Table | Section | Document)


def _draw(block: Block, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
    """Yield what Rich prints for one block."""
    match block:
        case str() | Styled():
            yield _text(block)
        case Facts():
            columns = Column(style="dim", no_wrap=True), Column(overflow="fold")
            grid = Grid.grid(*columns, padding=(0, GAP))
            for pair in block.shown:
                grid.add_row(*map(_text, pair))
            yield grid
        case Table():
            yield from _draw_table(block, console, options)
        case Section():
            yield TerminalView(Document(block.heading, block.blocks))
        case Document():
            yield TerminalView(block)


def _draw_table(
    table: Table, console: Console, options: ConsoleOptions
) -> Iterator[RenderableType]:
    """Draw each row on one line, with its details below it.

    A name that is too long for the first column gets a line of its own above its row, so that
    it can be copied and searched for. Rich has no cell that spans columns, so the table is
    drawn first, and these lines are put between its rows.
    """
    header = [Text(printable_lines(title.split("\n"))) for title in table.header]
    rows = [list(map(_text, row)) for row in table.rows]
    widths = _column_widths([header, *rows], table.droppable, options.max_width)
    grid = Grid(box=None, pad_edge=False, padding=(0, GAP, 0, 0))
    for index, (title, width) in enumerate(zip(header, widths, strict=False)):
        side: JustifyMethod = "right" if index in table.numeric else "left"
        grid.add_column(title, justify=side, width=width, no_wrap=True)
    for name, *cells in rows:
        grid.add_row(name if name.cell_len <= widths[0] else "", *cells[: len(widths) - 1])

    lines = console.render_lines(grid, options, pad=False, new_lines=True)
    header_height = len(lines) - len(rows)
    yield from map(Segments, lines[:header_height])
    for index, (name, *_) in enumerate(rows):
        if name.cell_len > widths[0]:
            yield name
        yield Segments(lines[header_height + index])
        for detail in table.details[index] if table.details else ():
            yield Padding(_text(Styled(detail)), (0, 0, 0, 2 * GAP), expand=False)


def _column_widths(rows: Sequence[Sequence[Text]], droppable: int, room: int) -> list[int]:
    """Return the widths of the columns that fit in ``room``. Only the first is ever squeezed."""
    name, *others = (
        max(cell_len(line) for cell in column for line in cell.plain.split("\n"))
        for column in zip(*rows, strict=True)
    )
    room -= sum(others) + GAP * len(others)
    for _ in range(droppable):
        if room < min(name, NARROWEST_NAME):
            room += others.pop() + GAP
    return [max(min(name, room), 1), *others]


def _text(value: str | Styled) -> Text:
    """Return text that Rich will not read as markup, and a terminal not as control codes."""
    return Text(printable(str(value)), _STYLES[value.tone] if isinstance(value, Styled) else "")
