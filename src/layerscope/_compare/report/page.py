"""Writes a comparison as one HTML file, or as Markdown with its pictures beside it."""

from collections.abc import Callable
from itertools import count, islice
from pathlib import Path
from urllib.parse import quote

from layerscope._compare.report import heatmaps
from layerscope._compare.report.terminal import (
    FIGURE_COLUMNS,
    Row,
    as_json,
    row_label,
    tensor_table,
)
from layerscope._compare.result import Comparison
from layerscope._render.document import Block, Document, Facts, Picture, Section, Table, Tone
from layerscope._render.html import as_page
from layerscope._render.markdown import as_markdown
from layerscope._render.sharing import redact_locations, warn_of_values
from layerscope._util.output_files import replacing
from layerscope._util.text import number

MOST_ROWS, MOST_PICTURES = 1000, 12

_COLUMNS = {"rel_l2": ("relative error", number), **FIGURE_COLUMNS}


def write_report(
    comparison: Comparison, path: Path, *, draw_passed: bool = False, draw_failed: bool = True
) -> None:
    """Write a comparison's verdict, table and heatmaps to a file.

    A path that ends in ``.html`` gets one self-contained page, and any other gets Markdown.
    ``draw_passed`` and ``draw_failed`` choose which tensors get heatmaps.
    """
    # Opened first, so that a path that cannot be written is refused before any drawing.
    with replacing(path, make_folder=True) as sink:
        document, picture_count = _document(comparison, draw_passed, draw_failed)
        is_html = path.suffix.lower() == ".html"
        text = as_page(document) if is_html else as_markdown(document, _picture_writer(path))
        sink.write(text.encode())
    warn_of_values(picture_count)


def _document(comparison: Comparison, draw_passed: bool, draw_failed: bool) -> tuple[Document, int]:
    """Return the report, and the number of tensors whose values it shows."""
    summary = as_json(comparison)
    rows: list[Row] = sorted(summary["tensors"], key=lambda row: row["passed"])
    facts = [("Target", comparison.target), ("Reference", comparison.reference)]
    if comparison.first_divergence is not None:
        facts.insert(0, ("First divergence", str(comparison.first_divergence)))
        if passing := summary["passing_tolerance"]:
            facts.append(("Tolerance", f"All would pass with {passing}"))
    facts += comparison._facts()
    facts += [("Note", note) for note in comparison.notes]
    if len(rows) > MOST_ROWS:
        cut = f"The table has {MOST_ROWS:,} of {len(rows):,} tensors. --json gives all."
        facts.append(("Note", cut))

    wanted: dict[str, Row] = {}
    for row in rows:
        if draw_passed if row["passed"] else draw_failed:
            wanted.setdefault(row["name"], row)
    cards = (_heatmap_card(comparison, row) for row in wanted.values())
    drawn = list(islice(filter(None, cards), MOST_PICTURES))
    if len(drawn) < len(wanted):
        why = (
            f"{len(drawn)} of {len(wanted):,}. They need both sides' values, in one shape, and a "
            f"report has at most {MOST_PICTURES}. Name tensors to choose them."
        )
        facts.append(("Heatmaps", why))

    table = tensor_table(rows[:MOST_ROWS], _COLUMNS)
    cells = [[*line, row["reason"]] for line, row in zip(table.rows, rows, strict=False)]
    blocks: list[Block] = [
        *comparison._setting_blocks(redact_locations),
        Facts([(label, redact_locations(text)) for label, text in facts]),
        Section("Tensors", [Table([*table.header, "reason"], cells, table.numeric)]),
    ]
    if drawn:
        blocks.append(Section("Heatmaps", drawn))
    tone: Tone = "good" if comparison.passed else "error"
    return Document(comparison._verdict(), blocks, tone), len(drawn)


def _heatmap_card(comparison: Comparison, row: Row) -> Document | None:
    """Return one tensor's heatmaps with a caption, or None if there are no values to draw."""
    pair = comparison._arrays(row["name"])
    if pair is None or not pair[0].size:
        return None
    maps, shape = heatmaps.shrink_pair(*pair), pair[0].shape
    caption = f"{row['reason']}. Shape {shape}"
    if len(shape) > 2:
        caption += ", drawn as {} by {}".format(*maps.matrix)
    if maps.block != (1, 1):
        caption += ". A cell shows the value furthest from zero among {} by {}".format(*maps.block)
    if maps.cells[2].any():
        caption += ". The ring marks the largest difference"
    blocks: list[Block] = [f"{caption}.", Picture(heatmaps.draw(maps), "Heatmaps")]
    return Document(row_label(row), blocks, "good" if row["passed"] else "error")


def _picture_writer(report: Path) -> Callable[[bytes], str]:
    """Return a function that saves a PNG in a folder beside the report, and returns its URL."""
    folder, numbers = report.with_name(f"{report.stem}_pictures"), count(1)

    def write(png: bytes) -> str:
        name = f"{next(numbers)}.png"
        with replacing(folder / name, make_folder=True) as sink:
            sink.write(png)
        return f"{quote(folder.name, errors='surrogateescape')}/{name}"

    return write
