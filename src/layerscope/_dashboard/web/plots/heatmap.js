// The heatmap of one statistic, with a row for each tensor and a column for each bucket of steps.
// signal.js draws its rows of layers or heads with the same parts.

import { ask } from "../answer-cache.js";
import { empty, h, percent, sizedBox } from "../dom.js";
import {
  ESTIMATED,
  kindName,
  layerName,
  plural,
  sentence,
  span,
  statName,
  steps,
} from "../format.js";
import { decodeBytes, decodeFloats } from "../source.js";
import { go, toLayer } from "../url-state.js";
import { link } from "../widgets/controls.js";
import { recordedSpans, spanAt, stepShare } from "./buckets.js";
import { cellCanvas, colourLegend } from "./cell-canvas.js";
import { colourCells } from "./heatmap-colours.js";
import { frame, stepAxis } from "./interaction.js";

const LABEL_PX = 10.5;
const TALLEST_ROW_PX = 72;
const MANY_ROWS = 300;

/** Whether a layer is `parent`, or lies inside it. */
export const isWithin = (layer, parent) =>
  parent === "" || layer === parent || [".", "/"].some((dot) => layer.startsWith(parent + dot));

/**
 * Decode an answer's arrays, keeping the rows that `keep` accepts and the buckets that hold data.
 */
export function decode(answer, estimated, keep) {
  const all = {
    lo: decodeFloats(answer.lo),
    hi: decodeFloats(answer.hi),
    bad: decodeBytes(answer.bad),
  };
  const stride = answer.buckets.starts.length;
  const everyRow = answer.names.map((name, i) => ({
    name,
    layer: answer.layers[i],
    mark: estimated.has(name) ? "~" : "",
    start: i * stride,
  }));
  const spans = recordedSpans(answer.buckets, (i) =>
    everyRow.some(({ start }) => all.bad[start + i] || !Number.isNaN(all.hi[start + i])),
  );
  const rows = everyRow.filter(keep);
  const pick = (values) => {
    const picked = new values.constructor(rows.length * spans.length);
    let at = 0;
    for (const { start } of rows)
      for (const { index } of spans) picked[at++] = values[start + index];
    return picked;
  };
  return {
    rows,
    spans,
    width: spans.length,
    lo: pick(all.lo),
    hi: pick(all.hi),
    bad: pick(all.bad),
  };
}

/** Return the indexes of the rows of a mark's layer, or else of the layers inside it. */
export function markedRows(rows, { layer }) {
  if (layer == null) return [];
  const where = (test) => rows.flatMap((row, i) => (test(row.layer) ? [i] : []));
  const own = where((other) => other === layer);
  return own.length || layer === "" ? own : where((other) => isWithin(other, layer));
}

/** Return the box that is drawn around a mark's rows. */
function outline({ tone, indexes }, total) {
  const style = {
    top: percent(indexes[0] / total),
    height: percent((indexes.at(-1) - indexes[0] + 1) / total),
  };
  return h(`div.row-mark.${tone}`, { style });
}

/** Return the column of row names. It shows as many as fit, those of marked rows first. */
function rowLabels(rows, marked, target) {
  const gutter = sizedBox("row-labels", (_, height) => {
    const crowding = (rows.length * LABEL_PX) / height;
    // Once names must be skipped, the rest may as well have air.
    const gap = crowding > 1 ? crowding * 1.4 : crowding;
    gutter.classList.toggle("tight", gap > 0.8 && gap <= 1);
    const tones = new Map();
    const offer = (i, tone) => {
      if ([...tones.keys()].every((other) => Math.abs(other - i) >= gap)) tones.set(i, tone);
    };
    for (const { tone, indexes } of marked) indexes.forEach((i) => offer(i, `.marked.${tone}`));
    for (let i = 0; i < rows.length; i += Math.ceil(gap)) offer(i, "");
    const labels = [...tones].map(([i, tone]) => {
      const { name, mark } = rows[i];
      const attributes = {
        style: { top: percent((i + 0.5) / rows.length) },
        title: name,
        tabindex: -1,
      };
      const text = h("bdi", {}, layerName(name) + (mark && ` ${mark}`));
      const changes = target(rows[i]);
      return changes ? link(`a${tone}`, changes, attributes, text) : h(`a${tone}`, attributes, text);
    });
    gutter.replaceChildren(...labels);
  });
  return gutter;
}

/** Return the tooltip's lines for a cell. */
function tooltipLines(data, what, step, row) {
  const name = layerName(data.rows[row].name);
  const at = spanAt(data.spans, step);
  if (!at) return [name, steps(step, step), "not recorded"];
  const cell = row * data.width + data.spans.indexOf(at);
  const figure = data.rows[row].mark + span(data.lo[cell], data.hi[cell]);
  const value = !Number.isNaN(data.hi[cell]) && `${what}: ${figure}`;
  const facts = [value, data.bad[cell] && "NaN or Inf"].filter(Boolean);
  return [name, steps(at.first, at.last), ...(facts.length ? facts : ["not recorded"])];
}

/** Return the labels of the rows in a kind's heatmap. */
export const tensorLabels = (run, kind) =>
  (run.tensors[kind] ?? []).map(({ name, estimated }) => name + (estimated ? " ~" : ""));

/** Return the card for a heatmap and the panels that share its step axis, with room for `labels`. */
export function heatmapCard(labels, panels) {
  const longest = labels.reduce((most, label) => Math.max(most, label.length), 0);
  const card = h("div.card.stack", {}, panels);
  card.style.setProperty("--longest-name", longest);
  return card;
}

/**
 * Fetch a heatmap and return its panel. `under` keeps the layers inside one module, and `filter`
 * the names that contain some text.
 */
export async function heatmapPanel(page, { kind, stat, scale: mode, under = "", filter = "" }) {
  const { run } = page;
  const width = run.tensors[kind]?.length > MANY_ROWS ? page.width / 2 : page.width;
  const params = { kind, stat, ...page.window, ...page.only, width, layer: under || null };
  const isExact = run.exact_stats.includes(stat);
  const estimated = (run.tensors[kind] ?? []).filter((tensor) => tensor.estimated && !isExact);
  const data = decode(
    await ask(run, "/api/heatmap", params),
    new Set(estimated.map(({ name }) => name)),
    ({ name, layer }) =>
      isWithin(layer, under) && name.toLowerCase().includes(filter.toLowerCase()),
  );
  const { rows, spans } = data;
  const what = `${kindName(kind)}: ${statName(stat)}`;
  if (!rows.length && filter) return empty(`No row's name holds “${filter}”`, "Clear the filter.");
  if (!rows.length || !spans.length) {
    return empty(
      `Nothing was recorded for ${what}`,
      "Choose another kind, statistic or range of steps.",
    );
  }
  return heatmapSection(page, data, {
    title: what,
    figure: statName(stat),
    facts: [plural(rows.length, "tensor")],
    mode,
    preferred: stat.endsWith("_share") && "share",
    flags: !run.loss_name || under !== "",
    rowsOf: (mark) => markedRows(rows, mark),
    target: ({ layer, name }) => toLayer(layer, kind, name),
  });
}

/**
 * Return the panel for decoded rows. `figure` names a cell's value, `rowsOf(mark)` gives the rows
 * to outline, and `target(row)` any changes that a click on the row makes. With `end`, a cell of
 * several steps always shows that one of its `lo` and `hi`.
 */
export function heatmapSection(page, data, options) {
  const { title, figure, mode, preferred, end, flags, rowsOf, target } = options;
  const { run, range } = page;
  const { rows, spans } = data;
  const shown = end ? { ...data, lo: data[end], hi: data[end] } : data;
  const { scale, codes, weights } = colourCells(shown, mode, preferred);
  const columns = spans.map(({ first, until }) => [
    stepShare(range, first - 0.5),
    stepShare(range, until + 0.5),
  ]);
  const marked = page.marks
    .map((mark) => ({ tone: mark.tone, indexes: rowsOf(mark) }))
    .filter(({ indexes }) => indexes.length);
  const area = frame(page, {
    label: `Heatmap of ${title}`,
    rows: rows.length,
    firstRow: marked[0]?.indexes[0],
    flags,
    read: (step, row) => tooltipLines(data, figure, step, row),
    onPick: (row) => target(rows[row]) && go(target(rows[row])),
  });
  const plot = h(
    "div.plot",
    {
      style: {
        maxHeight: `${rows.length * TALLEST_ROW_PX}px`,
        minHeight: `${Math.min(rows.length * 24, 220)}px`,
      },
    },
    cellCanvas({ rows: rows.length, columns, codes, weights, ramp: scale.ramp }),
    rowLabels(rows, marked, target),
    marked.map((mark) => outline(mark, rows.length)),
    area,
  );
  const only = page.only && `${page.only.tag} = ${page.only.value}`;
  const facts = [...options.facts, only, page.other && `of “${run.name}”`, scale.note];
  if (rows.some(({ mark }) => mark)) facts.push(ESTIMATED);
  const caption = h(
    "div.caption",
    {},
    h("h3", {}, sentence(title)),
    h("span.subtitle", {}, facts.filter(Boolean).join(" · ")),
    colourLegend(scale),
  );
  return h("section.heatmap.wide", {}, caption, plot, stepAxis(range, 10));
}
