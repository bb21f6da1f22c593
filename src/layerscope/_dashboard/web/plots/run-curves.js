// The losses of any number of runs in one plot, beside a legend that names each run's settings.

import { h } from "../dom.js";
import { count, number, plural, steps } from "../format.js";
import { stepRanges } from "../page-context.js";
import { get } from "../source.js";
import { hashWith } from "../url-state.js";
import { select } from "../widgets/controls.js";
import { differingAmong, settingOf, settingText } from "../widgets/settings.js";
import { extent } from "./axes.js";
import { spanAt } from "./buckets.js";
import { SERIES_COLOURS, seriesColour, themeColour } from "./colours.js";
import { clamp, frame, stepAxis } from "./interaction.js";
import { chart, spansOf } from "./line-chart.js";

const CURVES = [
  [null, "Loss"],
  ["val_loss", "Validation loss"],
];
const AXES = [
  [null, "automatic"],
  ["linear", "linear"],
  ["log", "log"],
];
const WIDTH = 400;
const TICKS = 5;
const MOST_NAMED_SETTINGS = 3;
const MOST_IN_TOOLTIP = 8;
const DIVERGED_RATIO = 1000;
const HEADROOM = 10;
const GOLDEN_ANGLE = 137.5;
// The latest answer for each run, since there may be more runs than the page's cache holds.
const answers = new Map();

/** Return the look of the n-th line: the theme's colours, then those dashed, then other hues. */
function lookOf(n) {
  if (n >= 2 * SERIES_COLOURS) return { colour: `hsl(${(n * GOLDEN_ANGLE) % 360} 60% 50%)` };
  return { colour: seriesColour(n), dashed: n >= SERIES_COLOURS };
}

/** Return a run's line, or `{problem}` with the reason why it has none. */
async function fetchLine(run, curve, window) {
  const name = run.curves[curve];
  if (name === undefined) return { problem: run.verdict ? "not logged" : "not read yet" };
  const key = JSON.stringify([name, window, run.created, run.status, run.last_step]);
  if (answers.get(run.id)?.key !== key) {
    const answer = get("/api/scalars", { run: run.id, name, ...window });
    answers.set(run.id, { key, answer });
  }
  try {
    const { buckets, mean, bad } = await answers.get(run.id).answer;
    const last = Math.max(Math.min(buckets.last, run.last_step), buckets.starts.at(-1) ?? 0);
    return { buckets: { ...buckets, last }, middle: mean, bad, bands: [] };
  } catch (error) {
    answers.delete(run.id);
    return { problem: error.message };
  }
}

/** Return the size at which to cut the lines off, if one that diverged would flatten the rest. */
function ceilingOf(lines) {
  const peaks = lines
    .map(({ middle }) => extent([middle]))
    .map(({ lo, hi }) => Math.max(-lo, hi))
    .filter((peak) => peak > 0)
    .sort((a, b) => a - b);
  const usual = peaks[(peaks.length - 1) >> 1];
  return peaks.at(-1) > DIVERGED_RATIO * usual ? HEADROOM * usual : Infinity;
}

function valueAt(line, step) {
  const at = line.spans && spanAt(line.spans, step);
  if (!at) return null;
  return line.bad[at.index] ? "NaN or Inf" : number(line.middle[at.index]);
}

/** Return what the legend says of a line beside its run's name. */
function remarks({ run, problem, bad, buckets }, settings) {
  const spoilt = bad?.findIndex(Boolean) ?? -1;
  const about = buckets?.stride > 1 ? "about " : "";
  return [
    ...settings.map((name) => `${name} ${settingText(settingOf(run, name))}`),
    problem,
    spoilt >= 0 && `NaN or Inf at ${about}step ${count(buckets.starts[spoilt])}`,
  ].filter(Boolean);
}

/** Return the card that draws these runs of the listing. Pointing at a key picks its line out. */
export async function runCurves(listing, runs, state) {
  const curve = state.curve === "val_loss" ? "val_loss" : "loss";
  const ranges = stepRanges(state, runs);
  const window = { ...(ranges.zoomed ? ranges.range : {}), width: WIDTH };
  const lines = await Promise.all(
    runs.map(async (run, n) => {
      const line = await fetchLine(run, curve, window);
      return { ...line, ...lookOf(n), run, spans: line.problem ? undefined : spansOf(line) };
    }),
  );
  const drawn = lines.filter((line) => line.spans?.length);
  const ceiling = state.y ? Infinity : ceilingOf(drawn);

  const picture = h("div");
  function paint(picked) {
    const faded = (line) => ({ ...line, colour: themeColour("border") });
    const others = drawn.filter((line) => line !== picked);
    const shown = drawn.includes(picked) ? [...others.map(faded), picked] : drawn;
    const plain = (line) => ({
      ...line,
      middle: Array.from(line.middle, (value) => value && clamp(value, -ceiling, ceiling)),
      // The stripes of many runs would hide the lines, so only the picked one has them.
      bad: line === picked ? line.bad : line.bad.map(() => 0),
    });
    const { layers, log } = chart(shown.map(plain), ranges.range, state.y, TICKS, false);
    picture.replaceChildren(...layers.flat(Infinity).filter(Boolean));
    return log;
  }
  const log = drawn.length > 0 && paint();

  const settings = differingAmong(listing, runs).slice(0, MOST_NAMED_SETTINGS);
  const values = lines.map(() => h("output", { "aria-live": "off" }));
  const keys = lines.map((line, i) => {
    const style = { borderTopColor: line.colour, borderTopStyle: line.dashed ? "dashed" : "solid" };
    const [pick, drop] = [() => drawn.length && paint(line), () => drawn.length && paint()];
    const href = hashWith({ run: line.run.id, theme: state.theme }, {});
    return h(
      "a",
      { href, onpointerenter: pick, onpointerleave: drop, onfocus: pick, onblur: drop },
      h("i.stroke", { style }),
      h("span", {}, line.run.name, " ", h("small", {}, remarks(line, settings).join(" · "))),
      values[i],
    );
  });
  const area = frame(
    { ...ranges, state, marks: [], width: WIDTH },
    {
      label: "The chosen runs",
      read(step) {
        const known = lines.filter((line) => valueAt(line, step) != null);
        const more = known.length - MOST_IN_TOOLTIP;
        const texts = known.map((line) => `${line.run.name}: ${valueAt(line, step)}`);
        if (more > 0) texts.splice(MOST_IN_TOOLTIP, more, `${count(more)} more in the legend`);
        const isMerged = known.some(({ buckets }) => buckets.stride > 1);
        return [(isMerged ? "means around " : "") + steps(step, step), ...texts];
      },
      onCursor: (step) =>
        lines.forEach((line, i) => {
          values[i].textContent = step == null ? "" : (valueAt(line, step) ?? "–");
        }),
    },
  );
  const cut = ceiling < Infinity && `cut off at ${number(ceiling, 2)}`;
  const facts = [cut, log && "log scale", plural(runs.length, "run")].filter(Boolean).join(" · ");
  const blank = !drawn.length && h("p.blank", {}, "Not logged in these steps");
  return h(
    "section.card.run-curves",
    {},
    h(
      "div.caption",
      {},
      select("Draw", "curve", CURVES, state.curve),
      select("Axis", "y", AXES, state.y),
      h("span.subtitle", {}, facts),
    ),
    h("div.curve", {}, h("div.plot", {}, blank || picture, area), stepAxis(ranges.range, TICKS)),
    h("div.run-keys", { role: "group", "aria-label": "Legend" }, keys),
  );
}
