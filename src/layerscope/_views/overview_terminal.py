"""Lays out the overview of ``layerscope show`` for a terminal of any width."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from rich.cells import cell_len
from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from layerscope._query.signal_summaries import SignalSummary
from layerscope._query.signals import index_of, look_of
from layerscope._query.statistics import ESTIMATE_MARK, ESTIMATE_MEANING
from layerscope._query.summaries import Summary
from layerscope._render import palette
from layerscope._store.tables.missing_ranks import name_ranks
from layerscope._store.tables.recorder_scalars import StepTimeBreakdown, duration
from layerscope._util.loss_names import loss_name
from layerscope._util.text import counted, layer_name, listed, number, printable
from layerscope._views.overview import Overview
from layerscope._views.sparkline import ASCII, UNICODE, Glyphs, sparkline
from layerscope._views.status import describe_status

_GAP = 2
_NUMBER_WIDTH = 7
_SHORTEST_LINE, _ROOMY_LINE, _LONGEST_LINE = 6, 12, 60
_MOST_NOTES = 4
# The pale colours are backgrounds, since text in them could not be read on a light terminal.
_NAN, _INFINITY = f"bold {palette.NAN}", f"black on {palette.INFINITY}"
_ZERO = f"black on {palette.ZERO}"


def render(overview: Overview, width: int, *, ascii_only: bool = False) -> RenderableType:
    """Return an overview as Rich output: a title, the scalars, any notes, tables and a legend."""
    glyphs = ASCII if ascii_only else UNICODE
    parts: list[RenderableType] = [_title(overview)]
    if overview.hparams:
        parts.append(_settings(overview.hparams, width))
    if overview.scalars:
        parts.append(_scalars(overview.scalars, width, glyphs))
    if overview.timing:
        parts.append(_timing(overview.timing))
    parts += [Text(printable(note), "yellow") for note in _notes(overview)]
    if overview.layers or overview.tensors:
        table = _tensor_table if overview.stat else _layer_table
        parts += [Text(), table(overview, width, glyphs)]
    elif not overview.signals:
        hint = "This view has nothing to show. Try --stat std for every recorded tensor."
        return Group(*parts, Text(hint if overview.recorded_steps else "No statistics yet."))
    if overview.signals:
        parts += [Text(), *_signal_section(overview, width, glyphs)]
    steps = overview.steps
    span = f"steps {steps[0]}-{steps[-1]}" if len(steps) else "the run"
    legend = (
        f"Latest value, then its course over {span}, each line on its own scale.\n"
        f"{glyphs.zero} zero   {glyphs.non_finite} NaN or Inf   {glyphs.missing} not recorded"
    ) + (f"   {ESTIMATE_MARK} {ESTIMATE_MEANING}" if _has_estimates(overview) else "")
    if stage := overview.meta.get("grad"):
        legend += f"\nGradients are taken {printable(stage.replace('_', ' '))}."
    return Group(*parts, Text(), Text(legend, "dim"))


def _has_estimates(overview: Overview) -> bool:
    cells = [*overview.tensors.values(), *(cell for row in overview.layers for cell in row)]
    return any(isinstance(cell, Summary) and cell.curve.estimated for cell in cells)


def _title(overview: Overview) -> Text:
    status, steps = describe_status(overview.meta), len(overview.steps)
    facts = [status, counted(steps, "step")]
    if overview.ranks:
        facts.append(overview.ranks)
    if overview.recorded_steps != steps:
        facts.append(f"{overview.recorded_steps:,} with statistics")
    if overview.skipped_steps:
        facts.append(f"{overview.skipped_steps:,} skipped")
    return Text.assemble((printable(overview.path), "bold"), ": ", printable(", ".join(facts)))


def _settings(hparams: Mapping[str, Any], width: int) -> Text:
    """Return as many of the first hyperparameters as fit in about two lines."""
    shown: list[str] = []
    for name, value in hparams.items():
        text = f"{value:.4g}" if isinstance(value, float) else str(value)
        text = text[:7] if name == "git_commit" else text[:30] + "..." * (len(text) > 30)
        pair = printable(f"{name}={text}")
        if shown and cell_len("  ".join([*shown, pair])) > 2 * width - 50:
            break
        shown.append(pair)
    more = len(hparams) - len(shown)
    return Text("  ".join(shown + [f"and {more:,} more; see --json"] * bool(more)), "dim")


def _scalars(scalars: dict[str, Summary], width: int, glyphs: Glyphs) -> RenderableType:
    """Return a line for each of the first few logged scalars."""
    shown = dict(list(scalars.items())[:_MOST_NOTES])
    names = [printable(name) for name in shown]
    line = _sparkline_width(width - _widest(names) - 4 * _NUMBER_WIDTH - 4 * _GAP - 4)
    table = _table(header=False)
    for name, summary in zip(names, shown.values(), strict=True):
        low, high = _extremes(summary)
        table.add_row(
            Text(name),
            _latest_value(summary),
            _styled_sparkline(summary, min(line, 40), glyphs),
            f"min {low}  max {high}",
        )
    if more := len(scalars) - len(shown):
        return Group(table, Text(f"and {counted(more, 'more scalar')}; see --json", "dim"))
    return table


def _timing(timing: StepTimeBreakdown) -> Text:
    """Return the line that gives a step's usual length and each phase's share of it."""
    shares = (f"{phase} {share:.0%}" for phase, share in timing.shares.items() if share)
    return Text(f"{duration(timing.step_seconds)} a step: {', '.join(shares)}")


def _notes(overview: Overview) -> Iterator[str]:
    """Yield the warnings: the first NaN or infinity, and whatever the run lacks."""
    meta = overview.meta
    if place := _first_non_finite(overview):
        yield f"First NaN or Inf: {place}"
    unobserved = defaultdict(list)
    for item in meta["unobserved"]:
        names = (str(value) for key, value in item.items() if key != "reason")
        unobserved[item.get("reason")].append(_label(" ".join(names)))
    groups = {
        "Missing": [
            f"{name_ranks(part['ranks'])} from step {part['first_step']}: {part['reason']}"
            for part in meta["missing_ranks"]
        ],
        "Gap": [f"{_steps(gap)}{_on_rank(gap)}: {gap.get('reason')}" for gap in meta["gaps"]],
        "Not observed": [
            f"{listed(names, 3, str)}: {reason}" for reason, names in unobserved.items()
        ],
        "Thinned": [f"{_steps(part)}: one step in {part['every']}" for part in meta["thinned"]],
        "Damaged": [f"{item['file']}: {item['reason']}" for item in meta["damaged"]],
    }
    for title, notes in groups.items():
        yield from (f"{title}: {note}" for note in notes[:_MOST_NOTES])
        if len(notes) > _MOST_NOTES:
            yield f"{title}: {len(notes) - _MOST_NOTES:,} more; see --json"


def _first_non_finite(overview: Overview) -> str | None:
    """Return the step and the place of the first NaN or infinity, in a tensor or in the loss."""
    onset, scalars = overview.first_non_finite, overview.scalars
    loss = scalars[name] if (name := loss_name(scalars)) else None
    if onset is None:
        return None
    # Within a step, the loss comes before the backward pass and the update.
    latest = onset.step - (onset.kind not in ("activation_grad", "input_grad", "grad", "update"))
    step = loss.first_non_finite if loss and not overview.stat else None
    if step is not None and step <= latest:
        return f"step {step}, in the loss"
    return f"step {onset.step}, {onset.kind} {_label(onset.name)}"


def _steps(stretch: dict[str, int]) -> str:
    """Return a gap's or a thinned range's steps in words."""
    first, last = stretch["first_step"], stretch.get("last_step")
    if last is None:
        return f"from step {first}"
    return f"step {first}" if first == last else f"steps {first}-{last}"


def _on_rank(gap: dict[str, int]) -> str:
    return f" on rank {gap['rank']}" if "rank" in gap else ""


def _layer_table(overview: Overview, width: int, glyphs: Glyphs) -> Table:
    """Return the table with a row for each layer. It has the layers' types if there is room."""
    names = [_label(row.layer) for row in overview.layers]
    types = [printable(row.type or "") for row in overview.layers]
    digits = _NUMBER_WIDTH + _has_estimates(overview)
    room = width - _widest([*names, "layer"]) - 3 * (_GAP + digits + 1)
    type_room = _widest([*types, "type"]) + _GAP
    typed = room - type_room >= 3 * _ROOMY_LINE
    line = _sparkline_width((room - typed * type_room) // 3)

    table = _table()
    table.add_column("layer", overflow="fold")
    if typed:
        table.add_column("type", style="dim")
    for title in ("activation std", "grad norm", "update/weight"):
        table.add_column(title, no_wrap=True, overflow="crop")
    for name, kind, row in zip(names, types, overview.layers, strict=True):
        summaries = (row.activation_std, row.grad_norm, row.update_ratio)
        cells = [
            _latest_value(summary, digits) + " " + _styled_sparkline(summary, line, glyphs)
            for summary in summaries
        ]
        table.add_row(Text(name), *[Text(kind)] * typed, *cells)
    return table


def _tensor_table(overview: Overview, width: int, glyphs: Glyphs) -> Table:
    """Return the table with one statistic of each tensor: its latest value, course and range."""
    names = [_label(tensor.name) for tensor in overview.tensors]
    kinds = [tensor.kind for tensor in overview.tensors]
    numbers = 3 * (_NUMBER_WIDTH + _has_estimates(overview) + 1 + _GAP)
    line = _sparkline_width(width - _widest([*names, "name"]) - _widest(kinds) - numbers - 2 * _GAP)

    table = _table()
    table.add_column("name", overflow="fold")
    table.add_column("kind", style="dim", no_wrap=True)
    table.add_column(overview.stat or "", justify="right", no_wrap=True)
    table.add_column(no_wrap=True, overflow="crop")
    for title in ("lowest", "highest"):
        table.add_column(title, justify="right", no_wrap=True)
    for name, kind, summary in zip(names, kinds, overview.tensors.values(), strict=True):
        table.add_row(
            Text(name),
            kind,
            _latest_value(summary),
            _styled_sparkline(summary, line, glyphs),
            *_extremes(summary),
        )
    return table


def _signal_section(overview: Overview, width: int, glyphs: Glyphs) -> Iterator[RenderableType]:
    """Yield the table of all signals, or of one by layer, and a line that explains it."""
    rows, title = overview.signals, "signal" if overview.signals[0].layer is None else "layer"
    names = [printable(row.name) if row.layer is None else _label(row.layer) for row in rows]
    extremes = [_extreme(row) for row in rows]
    room = width - _widest([*names, title]) - _NUMBER_WIDTH - 1 - 2 * _GAP
    line = _sparkline_width(min(max(room - _widest(extremes), width // 6), 40))

    table = _table()
    table.add_column(title, overflow="fold", min_width=min(_widest(names), width // 3))
    table.add_column("latest".rjust(_NUMBER_WIDTH), no_wrap=True, overflow="crop")
    table.add_column("extreme of the run", overflow="fold")
    for name, row, extreme in zip(names, rows, extremes, strict=True):
        linear = look_of(row.name).scale == "from_zero"
        course = _styled_sparkline(row.summary, line, glyphs, linear)
        table.add_row(Text(name), _latest_value(row.summary) + " " + course, Text(extreme))
    yield table
    if overview.signal is None:
        if any(row.extreme and row.extreme.layer is not None for row in rows):
            yield Text("Each follows its most extreme layer. See all with --signal NAME.", "dim")
    elif index := index_of(overview.signal):
        look = look_of(overview.signal)
        yield Text(f"{look.title}: the {look.extreme} {index} of each layer at each step.", "dim")


def _extreme(row: SignalSummary) -> str:
    """Return a signal's extreme in words, as in "max 310 at step 9 in attn, head 3"."""
    if (found := row.extreme) is None:
        return "no finite value"
    end = "max" if look_of(row.name).extreme == "highest" else "min"
    text = f"{end} {number(found.value)} at step {found.step}"
    if row.layer is None and found.layer:
        text += f" in {printable(found.layer)}"
    return text if found.index is None else f"{text}, {index_of(row.name) or 'index'} {found.index}"


def _table(header: bool = True) -> Table:
    return Table(box=None, show_header=header, pad_edge=False, padding=(0, _GAP // 2))


def _latest_value(summary: Summary | None, width: int = _NUMBER_WIDTH) -> Text:
    """Return a summary's latest value, coloured if it is not finite, or a dash for None."""
    if summary is None:
        return Text("-".rjust(width), "dim")
    style = _NAN if math.isnan(summary.last) else _INFINITY if math.isinf(summary.last) else ""
    return Text.assemble((_marked_number(summary, summary.last).rjust(width), style))


def _styled_sparkline(
    summary: Summary | None, width: int, glyphs: Glyphs, linear: bool = False
) -> Text:
    text = Text(sparkline(summary.curve, width, glyphs, linear) if summary else "", "cyan")
    text.highlight_words([glyphs.non_finite], _NAN)
    text.highlight_words([glyphs.zero], _ZERO)
    text.highlight_words([glyphs.missing], palette.NOT_RECORDED)
    return text


def _extremes(summary: Summary) -> tuple[str, str]:
    low, high = summary.curve.extremes()
    return _marked_number(summary, low), _marked_number(summary, high)


def _marked_number(summary: Summary, value: float) -> str:
    """Format one of a summary's values, with a mark in front if it is an estimate."""
    mark = ESTIMATE_MARK if summary.curve.estimated and math.isfinite(value) else ""
    return mark + number(value)


def _sparkline_width(room: int) -> int:
    return max(_SHORTEST_LINE, min(room, _LONGEST_LINE))


def _widest(texts: Sequence[str]) -> int:
    return max(map(cell_len, texts))


def _label(name: str) -> str:
    return printable(layer_name(name))
