// The pictures of one signal: a heatmap of layers, heads or experts by steps, and a curve of its
// extreme. `signal` is an entry of the run's `signals`.

import { ask } from "../answer-cache.js";
import { empty } from "../dom.js";
import { layerName, plural } from "../format.js";
import { decodeBytes, decodeFloats } from "../source.js";
import { curvePanel } from "./curves.js";
import { decode, heatmapSection, markedRows } from "./heatmap.js";

/** Fetch a signal's rows: one for each layer, or those of one layer. */
function askRows(run, signal, layer, window) {
  // With one value in each layer, the answer for all layers has the row already.
  return ask(run, "/api/signal", { name: signal.name, layer: signal.index && layer, ...window });
}

/** Return a curve that follows, in each bucket, the row that is nearest to trouble. */
function extremeCurve(answer, { extreme }, layer) {
  const [lo, hi] = [answer.lo, answer.hi].map(decodeFloats);
  const bad = decodeBytes(answer.bad);
  const [ends, sign] = extreme === "highest" ? [hi, 1] : [lo, -1];
  const { starts } = answer.buckets;
  const rows = answer.layers.flatMap((own, row) => (layer == null || own === layer ? [row] : []));
  const columns = starts.map((_, column) => rows.map((row) => row * starts.length + column));
  const worse = (best, cell) => (best == null || sign * (ends[cell] - ends[best]) > 0 ? cell : best);
  const chosen = columns.map((cells) =>
    cells.filter((cell) => !Number.isNaN(ends[cell])).reduce(worse, null),
  );
  const pick = (values) => chosen.map((cell) => (cell == null ? null : values[cell]));
  return {
    buckets: answer.buckets,
    lo: pick(lo),
    hi: pick(hi),
    mean: pick(ends),
    bad: columns.map((cells) => Number(cells.some((cell) => bad[cell]))),
  };
}

/** Return the panel with the curve of a signal's extreme, in one layer or over all of them. */
export function signalCurve(page, signal, layer, look) {
  const { name, title, index, extreme, layers } = signal;
  if (!layers.length) return curvePanel(page, { name }, { title, ...look });
  const among = index ?? (layer == null && layers.length > 1 && "layer");
  const where = layer ?? (layers.length === 1 ? layers[0] : null);
  const facts = [among && `${extreme} ${among}`, where];
  const subtitle = facts.filter(Boolean).join(" · ");
  const axis = signal.scale === "from_zero" ? "linear" : null;
  const quantity = {
    isIn: (run) =>
      run.signals.some((own) => own.name === name && (layer == null || own.layers.includes(layer))),
    fetch: async (run, window) =>
      extremeCurve(await askRows(run, signal, layer, window), signal, layer),
  };
  return curvePanel(page, quantity, { title, subtitle, axis, ...look });
}

/** Return the heatmap of a signal's layers, or of the heads or experts of one layer. */
export async function signalHeatmap(page, signal, layer, mode) {
  const { title, index, extreme } = signal;
  const answer = await askRows(page.run, signal, layer, { ...page.window, ...page.only });
  const data = decode(answer, new Set(), () => true);
  if (!data.spans.length) return empty("Nothing was recorded in these steps", "Choose others.");
  const ofLayers = layer == null;
  const rowsOf = (mark) => {
    if ((mark.signal ?? signal.name) !== signal.name) return [];
    if (ofLayers) return markedRows(data.rows, mark);
    const row = data.rows.findIndex(({ name }) => name === `${index} ${mark.index}`);
    return mark.layer === layer && row >= 0 ? [row] : [];
  };
  return heatmapSection(page, data, {
    title,
    figure: index && ofLayers ? `${extreme} ${index}` : "value",
    facts: ofLayers
      ? [plural(data.rows.length, "layer"), index && `${extreme} ${index}`]
      : [plural(data.rows.length, index), layerName(layer)],
    mode,
    preferred: signal.scale,
    end: extreme === "highest" ? "hi" : "lo",
    flags: !page.run.loss_name,
    rowsOf,
    target: (row) => ofLayers && { signal: signal.name, layer: row.layer },
  });
}
