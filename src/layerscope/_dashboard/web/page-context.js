// Builds the `page` object that every view and plot of a run is given. It checks what it takes from
// the URL's hash, which anyone can edit.

import { ask, askSlow } from "./answer-cache.js";
import { count, onset } from "./format.js";
import { SERIES_COLOURS } from "./plots/colours.js";
import { integer } from "./url-state.js";
import { findingOnShow } from "./widgets/findings.js";

const BUCKETS = 500;

/** Return the runs' `whole` range of steps, the `range` in view, and whether that is `zoomed`. */
export function stepRanges(state, runs) {
  const started = runs.filter((run) => run?.last_step != null);
  const whole = {
    first: started.length ? Math.min(...started.map((run) => run.first_step)) : 0,
    last: Math.max(0, ...started.map((run) => run.last_step)),
  };
  const asked = [integer(state.first), integer(state.last)];
  const [first, last] = [asked[0] ?? whole.first, asked[1] ?? whole.last]
    .map((step) => Math.min(Math.max(step, whole.first), whole.last))
    .sort((a, b) => a - b);
  return { whole, range: { first, last }, zoomed: asked.some((step) => step !== undefined) };
}

/** Return the values that a run's tag has in a range of steps. */
async function valuesOf(run, tag, range) {
  if (!run || !Object.hasOwn(run.tags, tag)) return [];
  const { values } = await ask(run, "/api/tag", { tag, ...range });
  // A report has one answer, for all steps.
  const inView = values.filter(({ first, last }) => first <= range.last && range.first <= last);
  return inView.map(({ value }) => String(value));
}

/**
 * Return the `tag` to split by, and as `tagValues` those that it has in view. Of these, `drawn`
 * begins at `skipped` and has one for each colour. `only` is the one value to keep, if any.
 */
async function tagChoice({ tag, value, skip }, runs, range) {
  if (!Object.hasOwn(runs[0].tags, tag ?? "")) return {};
  const ofRuns = await Promise.all(runs.map((run) => valuesOf(run, tag, range)));
  const tagValues = [...new Set(ofRuns.flat())];
  if (value != null) return { tag, tagValues, drawn: [value], only: { tag, value } };
  const asked = integer(skip) ?? 0;
  const skipped = asked > 0 && asked < tagValues.length ? asked : 0;
  return { tag, tagValues, skipped, drawn: tagValues.slice(skipped, skipped + SERIES_COLOURS) };
}

/** Return the marks to draw on the plots: a finding's onset, and the first divergence. */
export function marksOf(finding, divergence) {
  const mark = ({ step, layer, evidence }, tone, label) => ({
    step,
    layer,
    signal: evidence?.signal,
    index: evidence?.index,
    tone,
    label,
  });
  return [
    finding && mark(finding, finding.severity, onset(finding)),
    divergence && mark(divergence, "divergence", `differs at step ${count(divergence.step ?? 0)}`),
  ].filter(Boolean);
}

/**
 * Return the `page`. Its `finding` is the one on show, and its `window` the steps and number of
 * buckets to ask for. `onLate` is called if the findings or the divergence arrive afterwards.
 */
export async function loadPage(state, view, run, other, onLate) {
  const [findings, divergence] = await Promise.all([
    askSlow("/api/findings", { run: run.id }, run.version, onLate),
    other &&
      askSlow(
        "/api/divergence",
        { run: run.id, other: other.id },
        `${run.version} ${other.version}`,
        onLate,
      ),
  ]);
  const finding = findingOnShow(findings.value?.findings ?? [], state);
  const ranges = stepRanges(state, [run, other]);
  return {
    state,
    view,
    run,
    other,
    findings,
    finding,
    divergence,
    marks: marksOf(finding, divergence?.value?.first_divergence),
    width: BUCKETS,
    window: { ...(ranges.zoomed || other ? ranges.range : {}), width: BUCKETS },
    ...ranges,
    ...(await tagChoice(state, [run, other], ranges.range)),
  };
}
