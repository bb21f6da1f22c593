// A panel of curves for one scalar, or one statistic of one tensor. It has a line for each run and
// tag value, in a band between its extremes.

import { ask } from "../answer-cache.js";
import { failure, h } from "../dom.js";
import { ESTIMATED, isEstimated, notRecorded, number, sentence, span, steps } from "../format.js";
import { shortener, wrapping } from "../names.js";
import { spanAt } from "./buckets.js";
import { seriesColour, themeColour } from "./colours.js";
import { frame, stepAxis } from "./interaction.js";
import { chart, spansOf } from "./line-chart.js";

const LONGEST_RUN_NAME = 28;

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

const runName = (page, run) =>
  shortener([page.run.name, page.other.name])(run.name, (text) => text.length <= LONGEST_RUN_NAME);

const covers = (at, step) => at.first <= step && step <= at.last;

/** Return the part of a whole line that lies in none of the steps of its `parts`. */
function restOf(line, parts) {
  const taken = parts.flatMap(({ spans }) => spans);
  const left = new Set(
    line.spans.filter(({ first }) => !taken.some((at) => covers(at, first))).map((at) => at.index),
  );
  const keep = (values) => values.map((value, i) => (left.has(i) ? value : null));
  const [lo, hi, mean, bad] = [line.lo, line.hi, line.mean, line.bad].map(keep);
  return { buckets: line.buckets, lo, hi, mean, bad };
}

/** Fetch a run's line or, in a split, one for each drawn value and one for the other steps. */
async function fetchLines(page, run, quantity, scale, sampled) {
  const source = quantity.fetch ? quantity : sourceOf(quantity);
  if (!run || !source.isIn(run)) return [];
  const { tag } = page;
  const values = tag && Object.hasOwn(run.tags, tag) ? page.drawn : [];
  const [all, ...answers] = await Promise.all(
    [{}, ...values.map((value) => ({ tag, value }))].map(async (only) =>
      scaled(await source.fetch(run, { ...page.window, ...only }), scale),
    ),
  );
  const mark = isEstimated(run, quantity.kind, quantity.name, quantity.stat) ? "~" : "";
  function toLine(answer, colour, part, whole) {
    // In a sample, NaN stands for a figure that could not be read.
    if (sampled) answer.bad = answer.bad.map(() => 0);
    const bands = [[answer.lo, answer.hi]];
    // Samples of one tag value must not be joined across a long stretch of another.
    const line = { ...answer, sampled: sampled && !part, whole, middle: answer.mean, bands };
    const label = [page.other && runName(page, run), part].filter(Boolean).join(", ");
    const look = { colour, dashed: run !== page.run, label, mark };
    return { ...line, ...look, run, part, spans: spansOf(line) };
  }
  const line = toLine(all, seriesColour(run === page.run ? 0 : 1));
  if (!values.length) return [line];
  const parts = answers.map((answer, hue) =>
    toLine(answer, seriesColour(hue), `${tag} = ${values[hue]}`, line.spans),
  );
  if (page.only) return parts;
  const rest = toLine(restOf(line, parts), themeColour("series-rest"), "other steps", line.spans);
  return rest.spans.length ? [...parts, rest] : parts;
}

/** Return a line's value in a span as text: `brief` for the legend, or in full for the tooltip. */
function valueText(line, at, brief) {
  const [lo, hi, mean] = [line.lo[at.index], line.hi[at.index], line.mean[at.index]];
  if (brief) return line.bad[at.index] ? "NaN/Inf" : line.mark + number(mean);
  const range = lo === hi ? "" : ` (${span(lo, hi)})`;
  const value = mean != null && line.mark + number(mean) + range;
  const parts = [value, line.bad[at.index] && "NaN or Inf"];
  return parts.filter(Boolean).join(", and ");
}

/**
 * Return the span to read of each line, if it has one. That is the latest of its run's, so a tag's
 * value is not read at a step at which the tag had another.
 */
function spansToRead(lines, step) {
  const spans = lines.map((line) => spanAt(line.spans, step));
  const isOver = (at, run) => spans.some((own, i) => lines[i].run === run && own?.first > at.last);
  return spans.map((at, i) => (at && !isOver(at, lines[i].run) ? at : undefined));
}

/** Return the tooltip's lines for a step. A value of other steps than the title's names them. */
function tooltipLines(page, lines, step) {
  const spans = spansToRead(lines, step);
  const [latest] = spans.filter(Boolean).sort((a, b) => b.first - a.first);
  const title = latest ? steps(latest.first, latest.last) : steps(step, step);
  const ofRun = (run) => {
    const texts = lines.flatMap((line, i) => {
      if (line.run !== run || !spans[i]) return [];
      const own = steps(spans[i].first, spans[i].last);
      const when = own === title ? "" : ` at ${own}`;
      return [(line.label && `${line.label}: `) + valueText(line, spans[i]) + when];
    });
    return texts.length ? texts : [(page.other ? `${runName(page, run)}: ` : "") + notRecorded(page)];
  };
  return [title, ...[...new Set(lines.map(({ run }) => run))].flatMap(ofRun)];
}

/** Return a line's entry in the legend. */
function lineKey({ label, colour, dashed }, value) {
  const style = { borderTopColor: colour, borderTopStyle: dashed ? "dashed" : "solid" };
  return h("span.key", {}, label && [h("i.stroke", { style }), label], value);
}

/** Return the legend's entries. A split of two runs lists the colours and the runs apart. */
function legend(page, lines, values) {
  if (!page.other || !page.tag) return lines.map((line, i) => lineKey(line, values[i]));
  const colours = new Map(lines.map((line) => [line.part ?? line.label, line.colour]));
  return [
    [...colours].map(([label, colour]) => lineKey({ label, colour })),
    [page.run, page.other].map((run, dashed) => lineKey({ label: runName(page, run), dashed })),
  ];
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
    h("h3", {}, options.heading ?? wrapping(title)),
    h("span.subtitle", {}, wrapping(facts.filter(Boolean).join(" · "))),
  ];
  const selector = wide ? "section.curve.wide" : "section.curve.card";
  let lines;
  try {
    const ofRun = (run) => fetchLines(page, run, quantity, scale, sampled);
    lines = (await Promise.all([page.run, page.other].map(ofRun))).flat();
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
    read: (step) => tooltipLines(page, lines, step),
    onCursor: (step) =>
      spansToRead(lines, step ?? NaN).forEach((at, i) => {
        values[i].textContent = at ? valueText(lines[i], at, true) : step == null ? "" : "–";
      }),
  });
  const keys = h("span.keys", {}, legend(page, lines, values));
  const blank = lines.every((line) => !line.spans.length);
  const note = blank && h("p.blank", {}, `${sentence(notRecorded(page))} in these steps`);
  const estimated = lines.some((line) => line.mark) && ESTIMATED;
  return h(
    selector,
    {},
    h("div.caption", {}, heading(subtitle, estimated, log && "log scale"), keys),
    h("div.plot", {}, note || layers, area),
    !wide && stepAxis(page.range, tickCount),
  );
}
