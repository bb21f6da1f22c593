// Draws lines and bands over steps with uPlot.
//
// A line is `{buckets, middle, bands, bad, colour, dashed?, sampled?}`. `middle` has its value in
// each bucket, `bands` pairs of arrays `[lower, upper]`, and `bad` flags the buckets with a NaN or
// an infinity. `sampled` is true for the resource samples, which are taken by the clock. A line
// of one tag value has as `whole` the spans of that line over all steps.

import { h, percent, sizedBox } from "../dom.js";
import { number } from "../format.js";
import uPlot from "../vendor/uPlot.esm.js";
import { extent, linearAxis, logAxis } from "./axes.js";
import { middleStep, recordedSpans, stepShare } from "./buckets.js";
import { themeColour } from "./colours.js";
import { stepTicks } from "./interaction.js";

const LOG_FROM_RATIO = 200;
const FEW_POINTS = 30;
const [MOST_PIECES, SHORTEST_PIECE, LONGEST_BRIDGE] = [8, 3, 12];
// uPlot's mode in which a line's gap also covers the steps that only other lines have.
const WIDEN_GAPS = 2;

/** Return the spans of steps in which a line has data. One that `joins` is drawn on to the next. */
export function spansOf({ buckets, middle, bad, sampled, whole }) {
  const spans = recordedSpans(buckets, (i) => middle[i] != null || bad[i]);
  spans.slice(1).forEach((next, i) => {
    // Samples are taken by the clock, so the steps between two of them are no gap.
    if (sampled) spans[i].until = next.first - 1;
    spans[i].joins = next.first <= spans[i].until + 1;
  });
  if (whole) bridgeTurns(spans, whole);
  return spans;
}

/**
 * Join a line across the turns of a tag's other values, if those would cut it into dashes. It still
 * breaks where nothing was recorded, and where its value stays away far longer than usual.
 */
function bridgeTurns(spans, whole) {
  const pauses = whole.filter(({ joins }) => !joins).map(({ first }) => first);
  const turns = spans
    .slice(1)
    .map(({ first: next }, i) => ({ span: spans[i], next, length: next - spans[i].first }))
    .filter(({ span, next }) => !span.joins && !pauses.some((at) => span.first <= at && at < next));
  const pieces = turns.length + 1;
  if (pieces <= MOST_PIECES && spans.length >= SHORTEST_PIECE * pieces) return;
  const usual = turns.map(({ length }) => length).sort((a, b) => a - b)[turns.length >> 1];
  for (const { span, length } of turns) span.joins = length <= LONGEST_BRIDGE * usual;
}

const arraysOf = (line) => [line.middle, ...line.bands.flat()];

/** Return the axis that `mode` names, or with no mode, whichever suits the values. */
function valueAxis(lines, mode) {
  const { lo, hi, least } = extent(lines.flatMap(arraysOf));
  const log = mode ? mode === "log" : lo >= 0 && hi / least > LOG_FROM_RATIO;
  return log ? logAxis(lo, hi, least) : linearAxis(lo, hi);
}

/**
 * Return a line as uPlot's columns, with a row of nulls at each gap. They hold positions on the
 * axis, since values can be too large or too close for uPlot's own ticks.
 */
function toColumns(line, axis) {
  const arrays = arraysOf(line);
  const columns = [[], ...arrays.map(() => [])];
  const add = (step, values) => [step, ...values].forEach((value, i) => columns[i].push(value));
  spansOf(line).forEach(({ index, until, joins }, i, spans) => {
    const place = (values) => (values[index] == null ? null : axis.position(values[index]));
    add(middleStep(line.buckets, index), arrays.map(place));
    if (spans[i + 1] && !joins)
      add(
        until + 1,
        arrays.map(() => null),
      );
  });
  return columns;
}

/** Return the points to draw as dots: all of a short line, or those with a gap on both sides. */
function lonePoints(plot, index) {
  const known = [...plot.data[index].entries()].filter(([, value]) => value !== undefined);
  const alone = (i) => known[i - 1]?.[1] == null && known[i + 1]?.[1] == null;
  return known
    .filter(([, value], i) => value !== null && (known.length <= FEW_POINTS || alone(i)))
    .map(([at]) => at);
}

/** Return uPlot's `series` and `bands` options for the lines. */
function styles(lines) {
  const series = [{}];
  const bands = [];
  for (const { colour, dashed, bands: pairs } of lines) {
    const points = { show: false, filter: lonePoints, size: 4, fill: colour };
    series.push({ stroke: colour, width: 1.5, dash: dashed ? [5, 3] : undefined, points });
    for (const _ of pairs) {
      bands.push({ series: [series.length + 1, series.length], fill: `${colour}2e` });
      const edge = { stroke: `${colour}59`, width: 0.75, points: { show: false } };
      series.push(edge, { ...edge });
    }
  }
  return { series, bands };
}

/** Return a striped box over each stretch of steps that held a NaN or an infinity. */
function badStretches(line, range, lane, lanes) {
  const stretches = [];
  let goesOn = false;
  for (const { index, first, until, joins } of spansOf(line)) {
    if (line.bad[index] && goesOn) stretches.at(-1).until = until;
    else if (line.bad[index]) stretches.push({ first, until });
    goesOn = line.bad[index] && joins;
  }
  return stretches.map(({ first, until }) => {
    const from = Math.max(0, stepShare(range, first - 0.5));
    const width = percent(Math.min(1, stepShare(range, until + 0.5)) - from);
    const vertical = { top: percent(lane / lanes), height: percent(1 / lanes) };
    return h(
      "div.bad-stretch",
      { style: { left: percent(from), width, ...vertical } },
      h("span", {}, "NaN or Inf"),
    );
  });
}

/**
 * Return the elements that draw the lines as `layers`, and whether the axis is logarithmic as
 * `log`.
 */
export function chart(lines, range, mode, tickCount, roomForFlags) {
  const axis = valueAxis(lines, mode);
  const [bottom, top] = [-0.06, roomForFlags ? 1.28 : 1.08];
  const surface = sizedBox("cells", (width, height) => {
    const grid = {
      size: 0,
      ticks: { show: false },
      grid: { stroke: themeColour("grid"), width: 1 },
    };
    const gridAt = (splits) => ({ ...grid, splits: () => splits, values: () => [] });
    const options = {
      width,
      height,
      padding: [0, 0, 0, 0],
      legend: { show: false },
      cursor: { show: false },
      scales: {
        x: { time: false, range: () => [range.first - 0.5, range.last + 0.5] },
        y: { range: () => [bottom, top] },
      },
      axes: [gridAt(stepTicks(range, tickCount)), gridAt(axis.ticks.map(axis.position))],
      ...styles(lines),
    };
    const tables = lines.map((line) => toColumns(line, axis));
    const gaps = tables.map((columns) => columns.map(() => WIDEN_GAPS));
    const plot = new uPlot(options, uPlot.join(tables, gaps), surface);
    return () => plot.destroy();
  });
  const labels = axis.ticks.map((tick) => {
    const style = { top: percent((top - axis.position(tick)) / (top - bottom)) };
    return h("span.tick", { style }, number(tick, 6));
  });
  const stretches = lines.map((line, lane) => badStretches(line, range, lane, lines.length));
  return { layers: [surface, stretches, labels], log: axis.log };
}
