// Two panels of one tensor's values over time: its percentile bands, and its histograms.

import { ask } from "../answer-cache.js";
import { h, percent } from "../dom.js";
import { ESTIMATED, isEstimated, notRecorded, number, span, steps } from "../format.js";
import { extent, linearAxis } from "./axes.js";
import { spanAt, stepShare } from "./buckets.js";
import { BAD, cellCanvas, colourLegend, level } from "./cell-canvas.js";
import { seriesColour } from "./colours.js";
import { frame, stepAxis } from "./interaction.js";
import { chart, spansOf } from "./line-chart.js";

const BANDS = [
  [1, 99],
  [7, 93],
  [16, 84],
  [31, 69],
];
const BUCKETS = 200;
const TICKS = 5;

const share = (value) => `${number(100 * value, 2)}%`;

/** Return a function that gives the tooltip's text, with `lines` describing a recorded bucket. */
function tooltipFor(page, spans, bad, lines) {
  return (step, row) => {
    const at = spanAt(spans, step);
    if (!at) return [steps(step, step), notRecorded(page)];
    return [
      steps(at.first, at.last),
      ...lines(at.index, row),
      ...(bad[at.index] ? ["NaN or Inf"] : []),
    ];
  };
}

const card = (page, title, note, legend, layers) =>
  h(
    "section.curve.card.tall",
    {},
    h("div.caption", {}, h("h3", {}, title), note && h("span.subtitle", {}, note), legend),
    h("div.plot", {}, layers),
    stepAxis(page.range, TICKS),
  );

/** Return the panel of percentiles. */
function bandsCard(page, { min, max, percentiles, bad }, line, spans, note) {
  const { layers, log } = chart([line], page.range, page.state.y ?? "linear", TICKS);
  const read = tooltipFor(page, spans, bad, (i) =>
    line.middle[i] == null
      ? []
      : [
          `all: ${span(min[i], max[i])}`,
          ...BANDS.map(
            ([lo, hi]) => `${lo}–${hi}%: ${span(percentiles[lo][i], percentiles[hi][i])}`,
          ),
          `median: ${number(line.middle[i])}`,
        ],
  );
  const key = `median, 31–69, 16–84, 7–93, 1–99%, all${log ? " · log scale" : ""}`;
  const area = frame(page, { label: "Percentiles", read });
  return card(page, "Percentiles", note, h("span.keys", {}, key), [layers, area]);
}

/** Return the panel of histograms, which has a column of coloured bins for each bucket. */
function histogramCard(page, { edges, counts, bad }, spans, note) {
  const rows = Math.max(1, edges.length - 1);
  const most = Math.max(extent(counts.filter(Boolean)).hi, 0) || 1;
  const position = (value) => Math.sqrt(value / most);
  const shareAt = (index, row) => counts[index]?.[rows - 1 - row] ?? 0;
  const codes = new Uint16Array(rows * spans.length);
  const weights = new Float32Array(codes.length);
  spans.forEach(({ index }, column) => {
    // A step that is only partly NaN keeps its histogram, under a striped top edge.
    const striped = bad[index] ? (counts[index]?.some(Boolean) ? Math.ceil(rows / 30) : rows) : 0;
    for (let row = 0; row < rows; row++) {
      const cell = row * spans.length + column;
      weights[cell] = shareAt(index, row);
      codes[cell] = row < striped ? BAD : level(position(weights[cell]));
    }
  });
  const columns = spans.map(({ first, until }) =>
    [first - 0.5, until + 0.5].map((step) => stepShare(page.range, step)),
  );
  const axis = linearAxis(edges[0], edges.at(-1));
  const labels = axis.ticks.map((tick) =>
    h("span.tick", { style: { top: percent(1 - axis.position(tick)) } }, number(tick, 6)),
  );
  const read = tooltipFor(page, spans, bad, (i, row) => [
    `${span(edges[rows - 1 - row], edges[rows - row])}: ${share(shareAt(i, row))} of values`,
  ]);
  const scale = { ramp: "density", position, ticks: [0, most / 4, most], label: share };
  return card(page, "Histograms", note, colourLegend(scale, bad.some(Boolean) ? ["bad"] : []), [
    cellCanvas({ rows, columns, codes, weights, ramp: scale.ramp }),
    labels,
    frame(page, { label: "Histograms", rows, read }),
  ]);
}

/** Fetch a tensor's distribution, and return both panels. */
export async function distributionPanels(page, { kind, name }) {
  const params = { kind, name, ...page.window, ...page.only, width: BUCKETS };
  const answer = await ask(page.run, "/api/distribution", params);
  const { buckets, percentiles, bad } = answer;
  const bands = [[answer.min, answer.max], ...BANDS.map((pair) => pair.map((p) => percentiles[p]))];
  const line = { buckets, bad, bands, middle: percentiles[50], colour: seriesColour(0) };
  if (page.only) {
    const all = { kind, name, stat: "max", ...page.window, width: BUCKETS };
    const curve = await ask(page.run, "/api/series", all);
    line.whole = spansOf({ ...curve, middle: curve.mean });
  }
  const spans = spansOf(line);
  if (!spans.length) return h("p.note", {}, "No histogram was recorded in these steps.");
  const note = isEstimated(page.run, kind, name) && ESTIMATED;
  return h(
    "div.grid.pair",
    {},
    bandsCard(page, answer, line, spans, note),
    histogramCard(page, answer, spans, note),
  );
}
