// The panel that stacks each phase's share of a step's time, over steps.

import { ask } from "../answer-cache.js";
import { h, percent, sizedBox } from "../dom.js";
import { notRecorded, number, sentence, steps } from "../format.js";
import { lastStep, recordedSpans, spanAt, stepShare } from "./buckets.js";
import { themeColour } from "./colours.js";
import { frame, stepAxis } from "./interaction.js";

const nameOf = (phase) => `recorder:${phase}_seconds`;
export const STEP = nameOf("step");
const PHASES = ["data", "forward", "backward", "optimizer", "validation", "recorder"];
const WARM_UP_STEPS = 3;
// Less than this is rounding.
const LEAST_SHARE = 1e-2;

const sum = (values) => values.reduce((a, b) => a + b, 0);
const duration = (seconds) =>
  seconds >= 1 ? `${number(seconds, 3)} s` : `${number(1000 * seconds, 3)} ms`;
const share = (part) => (part > 0 && part < 0.005 ? "<1%" : `${Math.round(100 * part)}%`);

/**
 * Return the phases that took any time as `bands`, and each bucket's seconds by phase as `columns`.
 * A report may hold one curve more coarsely than another, so the curves are matched by step.
 */
async function fetchColumns(page) {
  const { run } = page;
  const curve = async (name) => {
    const answer = await ask(run, "/api/scalars", { name, ...page.window, ...page.only });
    return { ...answer, spans: recordedSpans(answer.buckets, (i) => answer.mean[i] != null) };
  };
  const phases = PHASES.filter((phase) => run.costs.includes(nameOf(phase)));
  const [whole, ...parts] = await Promise.all([STEP, ...phases.map(nameOf)].map(curve));
  const columns = whole.spans.map(({ index, first }) => {
    const seconds = parts.map(({ mean, spans }) => mean[spanAt(spans, first)?.index] ?? 0);
    const rest = whole.mean[index] - sum(seconds);
    seconds.push(rest > LEAST_SHARE * whole.mean[index] ? rest : 0);
    const last = lastStep(whole.buckets, index);
    return { first, last, until: last, seconds, total: sum(seconds) };
  });
  const bands = [...phases, "unsplit"]
    .map((phase, index) => ({ phase, index, colour: themeColour(`phase-${phase}`) }))
    .filter(({ index }) => columns.some(({ seconds }) => seconds[index] > 0));
  return { bands, columns: columns.filter(({ total }) => total > 0) };
}

function picture(bands, columns, range) {
  const canvas = h("canvas");
  const paint = (width, height) => {
    canvas.width = Math.round(width * devicePixelRatio);
    canvas.height = Math.round(height * devicePixelRatio);
    const pen = canvas.getContext("2d");
    const x = (step) => Math.round(stepShare(range, step) * canvas.width);
    for (const { first, last, seconds, total } of columns) {
      const [left, right] = [x(first - 0.5), x(last + 0.5)];
      let above = total;
      // From the top down, each over the last, so that no seam shows.
      for (const { index, colour } of bands.toReversed()) {
        const top = Math.round((1 - above / total) * canvas.height);
        pen.fillStyle = colour;
        pen.fillRect(left, top, right - left, canvas.height - top);
        above -= seconds[index];
      }
    }
  };
  return sizedBox("cells", paint, canvas);
}

/** Return the legend, with each phase's share of the time after the warm-up steps. */
function legend(bands, columns, run) {
  const warm = columns.filter(({ first }) => first >= run.first_step + WARM_UP_STEPS);
  const counted = warm.length ? warm : columns;
  const total = sum(counted.map((column) => column.total));
  return bands.map(({ phase, index, colour }) => {
    const own = sum(counted.map(({ seconds }) => seconds[index]));
    const swatch = h("i.swatch", { style: { background: colour } });
    const title = `${duration(own / counted.length)} a step`;
    return h("span.key", { title }, swatch, sentence(phase), h("b", {}, share(own / total)));
  });
}

export async function phasePanel(page) {
  const { bands, columns } = await fetchColumns(page);
  const read = (step) => {
    const at = spanAt(columns, step);
    if (!at) return [steps(step, step), notRecorded(page)];
    const line = ({ phase, index }) =>
      `${sentence(phase)}: ${duration(at.seconds[index])} (${share(at.seconds[index] / at.total)})`;
    return [steps(at.first, at.last), ...bands.toReversed().map(line)];
  };
  const ticks = [0, 0.25, 0.5, 0.75, 1].map((at) =>
    h("span.tick", { style: { top: percent(1 - at) } }, share(at)),
  );
  const layers = columns.length
    ? [picture(bands, columns, page.range), ticks]
    : h("p.blank", {}, `${sentence(notRecorded(page))} in these steps`);
  const title = "Share of the step";
  return h(
    "section.curve.wide.phases",
    {},
    h(
      "div.caption",
      {},
      h("h3", {}, title),
      page.other && h("span.subtitle", {}, page.run.name),
      h("span.keys", {}, legend(bands, columns, page.run)),
    ),
    h("div.plot", {}, layers, frame(page, { label: title, read })),
    stepAxis(page.range, 10),
  );
}
