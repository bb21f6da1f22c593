"""What ``layerscope list`` prints: a line for each run, and then what is wrong with which."""

from collections.abc import Iterator, Sequence
from typing import Any

from rich.cells import cell_len

from layerscope._diagnose.finding import ALL_CLEAR, headline
from layerscope._render.document import Block, Document, Styled, Table, Tone
from layerscope._render.terminal import GAP, NARROWEST_NAME, TerminalView
from layerscope._util.settings import setting_text
from layerscope._util.text import counted, number, printable
from layerscope._views.sweeps.summary import RunSummary
from layerscope._views.sweeps.table import column_of, fixed_cells

Column = tuple[str, list[str | Styled]]

_LOSSES = {"loss": "loss", "val_loss": "val\nloss", "best_val_loss": "best\nval"}
_STATUS_TONES: dict[str, Tone] = {
    "finished": "dim",
    "running": "info",
    "exited": "info",
    "interrupted": "warning",
    "stopped": "warning",
}
_MOST_EXPLAINED = 10
_LONGEST_SETTING = 32


def render(summaries: Sequence[RunSummary], hparams: Sequence[str], width: int) -> TerminalView:
    """Lay the runs out in ``width`` columns. Settings that have no room go below each run."""
    faulty = sum(summary.finding is not None for summary in summaries)
    count = f"{counted(len(summaries), 'run')}, {faulty or 'none'} with a finding"
    reservations = dict.fromkeys(s.verdict for s in summaries if _has_reservation(s))
    blocks: list[Block] = [count, _table(summaries, hparams, width)]
    if reservations:
        blocks.append(Styled(f"* {'; or '.join(map(str, reservations))}"))
    return TerminalView(Document("", [*blocks, *_faults(summaries)]))


def _has_reservation(summary: RunSummary) -> bool:
    return summary.finding is None and summary.verdict != ALL_CLEAR


def _table(summaries: Sequence[RunSummary], hparams: Sequence[str], width: int) -> Table:
    texts: list[Column] = [("run", [summary.run for summary in summaries])]
    if any(summary.status != "finished" for summary in summaries):
        statuses = (summary.status for summary in summaries)
        texts.append(("status", [Styled(s, _STATUS_TONES.get(s, "error")) for s in statuses]))
    texts.append(("finding", list(map(_finding, summaries))))
    records = list(map(fixed_cells, summaries))
    figures: list[Column] = [
        ("steps", ["-" if row["steps"] is None else f"{row['steps']:,}" for row in records])
    ]
    for name, title in _LOSSES.items():
        if any(row[name] is not None for row in records):
            cells = ("-" if row[name] is None else number(row[name]) for row in records)
            figures.append((title, list(cells)))

    room = width - min(_width(texts[0]), NARROWEST_NAME)
    room -= sum(_width(column) + GAP for column in texts[1:] + figures)
    settings, below = [], []
    for name in hparams:
        column: Column = column_of(name), [_setting(s.hparams.get(name)) for s in summaries]
        if _width(column) + GAP <= room:
            room -= _width(column) + GAP
            settings.append(column)
        else:
            below.append(name)
    header, columns = zip(*texts, *settings, *figures, strict=True)
    details = [_below(summary, below) for summary in summaries]
    rows = list(zip(*columns, strict=True))
    return Table(header, rows, range(len(texts), len(header)), details=details)


def _width(column: Column) -> int:
    title, cells = column
    return max(cell_len(printable(str(text))) for text in [*title.split("\n"), *cells])


def _finding(summary: RunSummary) -> Styled:
    if summary.finding:
        return Styled(summary.finding.kind, summary.finding.severity)
    return Styled("none*" if _has_reservation(summary) else "none")


def _setting(value: Any) -> str:
    text, half = setting_text(value, digits=4), _LONGEST_SETTING // 2
    return text if len(text) <= _LONGEST_SETTING else f"{text[: half - 3]}...{text[-half:]}"


def _below(summary: RunSummary, names: Sequence[str]) -> list[str]:
    pairs = [f"{n}={_setting(summary.hparams[n])}" for n in names if n in summary.hparams]
    return ["  ".join(pairs)] if pairs else []


def _faults(summaries: Sequence[RunSummary]) -> Iterator[Block]:
    faults = [(summary.run, summary.finding) for summary in summaries if summary.finding]
    for run, finding in faults[:_MOST_EXPLAINED]:
        yield Document(f"{run}: {headline(finding)}", [finding.message], finding.severity)
    if len(faults) > _MOST_EXPLAINED:
        yield Styled(f"... and {len(faults) - _MOST_EXPLAINED:,} more. --json has them all.")
