// A panel of curves for one scalar, or one statistic of one tensor. It has a line for each run and
// tag value, in a band between its extremes.

import { ask } from "../answer-cache.js";
import { failure, h } from "../dom.js";
import { count, ESTIMATED, isEstimated, number, span, steps } from "../format.js";
import { spanAt } from "./buckets.js";
import { SERIES_COLOURS, seriesColour } from "./colours.js";
import { frame, stepAxis } from "./interaction.js";
import { chart, spansOf } from "./line-chart.js";

/** Return a tensor's or scalar's source: whether it `isIn` a run, and how to `fetch` its curve. */
function sourceOf(quantity) {
  const { kind, name } = quantity;
  // Each run may have its own name for the loss.
  const nameIn = (run) => (!kind && name === "loss" ? run.loss_name : name);
  return {
    isIn: (run) =>
      kind
        ? run.tensors[kind]?.some((tensor) => tensor.name === name)
        : run.scalars.includes(nameIn(run)) || run.costs.includes(name),
    fetch: (run, window) =>
      ask(run, kind ? "/api/series" : "/api/scalars", { ...quantity, name: nameIn(run), ...window }),
  };
}

function scaled(answer, scale) {
  const times = (values) => values.map((value) => value && value * scale);
  return { ...answer, lo: times(answer.lo), hi: times(answer.hi), mean: times(answer.mean) };
}

/** Fetch a line for each run and tag value on the page. */
async function fetchLines(page, quantity, scale, sampled) {
  const source = quantity.fetch ? quantity : sourceOf(quantity);
  const { tag, tagValues } = page;
  const parts = [page.run, page.other]
    .filter((run) => run && source.isIn(run))
    .flatMap((run) =>
      tag && run.tags[tag]
        ? tagValues
            .slice(0, SERIES_COLOURS)
            .map((value, hue) => ({ run, hue, only: { tag, value } }))
        : [{ run, hue: run === page.run ? 0 : 1 }],
    );
  return Promise.all(
    parts.map(async ({ run, hue, only }) => {
      const answer = scaled(await source.fetch(run, { ...page.window, ...only }), scale);
      const label = [page.other && run.name, only && `${tag} = ${only.value}`].filter(Boolean);
      // In a sample, NaN stands for a figure that could not be read.
      if (sampled) answer.bad = answer.bad.map(() => 0);
      const line = { ...answer, sampled, middle: answer.mean, bands: [[answer.lo, answer.hi]] };
      const look = { colour: seriesColour(hue), dashed: run !== page.run, label: label.join(", ") };
      const mark = isEstimated(run, quantity.kind, quantity.name, quantity.stat) ? "~" : "";
      return { ...line, ...look, mark, spans: spansOf(line) };
    }),
  );
}

/** Return a line's value at a step as text: `brief` for the legend, or in full for the tooltip. */
function valueText(line, step, brief) {
  const at = spanAt(line.spans, step);
  if (!at) return brief ? "–" : "not recorded";
  const [lo, hi, mean] = [line.lo[at.index], line.hi[at.index], line.mean[at.index]];
  if (brief) return line.bad[at.index] ? "NaN/Inf" : line.mark + number(mean);
  const range = lo === hi ? "" : ` (${span(lo, hi)})`;
  const value = mean != null && line.mark + number(mean) + range;
  const parts = [value, line.bad[at.index] && "NaN or Inf"];
  return parts.filter(Boolean).join(", and ");
}

/** Return the tooltip's lines for a step. */
function tooltipLines(lines, step) {
  const at = lines.map((line) => spanAt(line.spans, step)).find(Boolean);
  const values = lines.map((line) => (line.label && `${line.label}: `) + valueText(line, step));
  return [at ? steps(at.first, at.last) : steps(step, step), ...values];
}

/** Return a line's entry in the legend. */
function lineKey({ label, colour, dashed }, value) {
  const style = { borderTopColor: colour, borderTopStyle: dashed ? "dashed" : "solid" };
  return h("span.key", {}, label && [h("i.stroke", { style }), label], value);
}

/**
 * Return the panel. `quantity` is `{name}` for a scalar, `{kind, name, stat}` for a tensor, or a
 * source of its own. A `wide` panel shares the step axis of the plot below it, and `scale`
 * multiplies the values. An element given as `heading` takes the place of the title's text, and
 * `axis` is used unless the user has chosen one.
 */
export async function curvePanel(page, quantity, options) {
  const { title, subtitle, wide, scale = 1, sampled } = options;
  const heading = (...facts) => [
    h("h3", {}, options.heading ?? title),
    h("span.subtitle", {}, facts.filter(Boolean).join(" · ")),
  ];
  const selector = wide ? "section.curve.wide" : "section.curve.card";
  let lines;
  try {
    lines = await fetchLines(page, quantity, scale, sampled);
  } catch (error) {
    return h(selector, {}, h("div.caption", {}, heading(subtitle)), failure(error));
  }
  const tickCount = wide ? 10 : 5;
  const { layers, log } = chart(
    lines,
    page.range,
    page.state.y ?? options.axis,
    tickCount,
    wide && page.marks.length > 0,
  );
  const values = lines.map(() => h("output", { "aria-live": "off" }));
  const area = frame(page, {
    label: [title, subtitle].filter(Boolean).join(" "),
    flags: wide,
    read: (step) => tooltipLines(lines, step),
    onCursor: (step) =>
      lines.forEach(
        (line, i) => (values[i].textContent = step == null ? "" : valueText(line, step, true)),
      ),
  });
  const unshown = page.tagValues.length - SERIES_COLOURS;
  const keys = h(
    "span.keys",
    {},
    lines.map((line, i) => lineKey(line, values[i])),
    unshown > 0 && h("span", {}, `${count(unshown)} more values: pick one above`),
  );
  const blank = lines.every((line) => !line.spans.length);
  const note = blank && h("p.blank", {}, "Not recorded in these steps");
  const estimated = lines.some((line) => line.mark) && ESTIMATED;
  return h(
    selector,
    {},
    h("div.caption", {}, heading(subtitle, estimated, log && "log scale"), keys),
    h("div.plot", {}, note || layers, area),
    !wide && stepAxis(page.range, tickCount),
  );
}
