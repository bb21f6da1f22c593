// The banners that show a run's diagnosis, and where two runs first differ.

import { failure, h, stable } from "../dom.js";
import { count, kindName, layerName, onset, plain, plural, sentence, words } from "../format.js";
import { wrapping } from "../names.js";
import { integer, toLayer, toSignal } from "../url-state.js";
import { link } from "./controls.js";

const TITLES = { non_finite: "NaN or Inf", not_updated: "Weights not updated" };
const MOST_LISTED = 4;

/** Whether a finding is one that the Timing view shows. */
export const isAboutCost = ({ kind }) =>
  ["input_bound", "slowdown", "memory_growth", "straggler"].includes(kind);

/** Return the run's signal that a finding is about, if any. */
export const signalOf = (finding, run) =>
  run.signals.find(({ name }) => name === finding.evidence?.signal);

/** Return a finding, if there is one, and those that it led to. */
export const withEffects = (finding) => (finding ? [finding, ...(finding.consequences ?? [])] : []);

const toSignalOf = ({ evidence, layer }) => toSignal(evidence.signal, layer);

/** Return what names a finding in the URL, wherever later findings push it in the list. */
function idOf(finding, all) {
  const twins = all.filter(({ kind, layer }) => kind === finding.kind && layer === finding.layer);
  return [finding.kind, finding.layer ?? "", twins.indexOf(finding)].join(":");
}

const countErrors = (all) =>
  all.flatMap(withEffects).filter(({ severity }) => severity === "error").length;

/**
 * Return the finding that the user chose, or else the leading one. A choice lapses once the run has
 * more errors than it had then, so that it cannot hide a new one.
 */
export function findingOnShow(all, state) {
  const holds = countErrors(all) <= (integer(state.errors) ?? Infinity);
  return (
    all.find((finding) => holds && idOf(finding, all) === state.finding) ??
    all.find(({ severity }) => severity !== "info") ??
    all.find(({ kind }) => kind === "interrupted") ??
    all.find(({ kind }) => kind === "plateau")
  );
}

export const title = ({ kind, in_loss }) =>
  (TITLES[kind] ?? sentence(words(kind))) + (in_loss ? " in the loss" : "");

const summary = (finding) =>
  title(finding) +
  (finding.layer ? ` in ${finding.layer}` : "") +
  (finding.step == null ? "" : ` ${onset(finding)}`);

function layerLink(layer, key, changes = toLayer(layer)) {
  const attributes = { "data-key": key, title: "Open this layer" };
  return link("a.name", changes, attributes, layer ? wrapping(layer) : "the model");
}

const folded = (key, label, content) =>
  h("details", {}, h("summary", { "data-key": key }, label), content);

const banner = (tone, badge, heading, ...body) =>
  stable(
    h(
      `section.finding.${tone}`,
      {},
      h("div.headline", {}, h("span.badge", {}, badge), heading),
      body,
    ),
  );

/** Return a finding's evidence and consequences, folded away. */
function details(finding) {
  const facts = Object.entries(finding.evidence ?? {}).map(([name, value]) => [
    words(name),
    plain(value),
  ]);
  const effects = (finding.consequences ?? []).map((effect) => ["led to", summary(effect)]);
  if (!facts.length && !effects.length) return null;
  const label = effects.length
    ? `Evidence and ${plural(effects.length, "consequence")}`
    : "Evidence";
  const rows = [...facts, ...effects].map(([name, value]) => [
    h("dt", {}, name),
    h("dd", {}, value),
  ]);
  return folded("evidence", label, h("dl", {}, rows));
}

const isUnchecked = ({ kind }) => kind === "not_checked";

/** Return what the diagnosis could not check, folded away, or false if it checked everything. */
function unchecked({ findings }) {
  const reasons = findings.value.findings
    .filter(isUnchecked)
    .map(({ message }) => h("p", {}, message));
  return reasons.length > 0 && folded("limits", "What could not be checked", h("div", {}, reasons));
}

/** Return links to the findings other than the one on show. */
function others({ findings, finding: shown, run }) {
  const all = findings.value.findings;
  const links = all.flatMap((finding) => {
    const view = isAboutCost(finding) ? "timing" : "overview";
    const choice = { finding: idOf(finding, all), errors: countErrors(all) };
    const changes = { view, ...choice, kind: null, stat: null, scale: null, rows: null };
    if (signalOf(finding, run)) Object.assign(changes, toSignalOf(finding));
    const attributes = { "data-key": `finding ${choice.finding}` };
    return finding === shown || isUnchecked(finding)
      ? []
      : [link(`a.chip.${finding.severity}`, changes, attributes, summary(finding))];
  });
  if (links.length <= MOST_LISTED) return links;
  return folded("others", plural(links.length, "other finding"), h("div.more", {}, links));
}

/** Return a link to each signal that the finding on show, or one that it led to, is about. */
function signalLinks({ finding, run }) {
  const links = new Map();
  for (const each of withEffects(finding)) {
    const signal = signalOf(each, run);
    if (!signal || links.has(signal)) continue;
    const attributes = { "data-key": `finding ${signal.name}` };
    links.set(signal, link("a", toSignalOf(each), attributes, `Show: ${signal.title}`));
  }
  return [...links.values()];
}

/** Return the banner for the finding on show, or for a run that is healthy or not yet diagnosed. */
export function findingsPanel(page) {
  const { findings, finding } = page;
  if (findings.error) return banner("info", "no diagnosis", failure(findings.error));
  // A run that was cut short always has a finding, so this diagnosis is from before its end.
  const isStale = !finding && ["failed", "interrupted", "stopped"].includes(page.run.status);
  if (!findings.value || isStale) return banner("info", "working", h("h2", {}, "Looking for faults…"));
  if (!finding) {
    const limits = unchecked(page);
    const [tone, badge] = limits ? ["info", "partly checked"] : ["healthy", "healthy"];
    return banner(
      tone,
      badge,
      h("h2", {}, page.run.status === "running" ? "No faults found so far" : "No faults found"),
      h("div.more", {}, limits, others(page)),
    );
  }
  const target = signalOf(finding, page.run) && toSignalOf(finding);
  const heading = h(
    "h2",
    {},
    title(finding),
    finding.layer != null && [" in ", layerLink(finding.layer, "finding layer", target)],
    finding.step != null && [" ", h("span.onset", {}, onset(finding))],
  );
  const toTiming =
    isAboutCost(finding) &&
    page.view !== "timing" &&
    link("a", { view: "timing" }, { "data-key": "finding timing" }, "Show the timing");
  const shortcuts = [toTiming, signalLinks(page)];
  return banner(
    finding.severity,
    finding.severity,
    heading,
    h("p", {}, wrapping(finding.message)),
    finding.advice && h("p.advice", {}, h("b", {}, "Next: "), wrapping(finding.advice)),
    h("div.more", {}, shortcuts, details(finding), unchecked(page), others(page)),
  );
}

/** Return the banner that says where two runs first differ, or null with only one run. */
export function divergencePanel({ other, divergence }) {
  if (!divergence) return null;
  const say = (...text) => banner("divergence", "compared", h("p", {}, text));
  if (divergence.error) return say(divergence.error.message);
  if (!divergence.value) return say(`Comparing with ${other.name}…`);
  const { passed, first_divergence: first } = divergence.value;
  if (!first)
    return say(passed ? `No difference from ${other.name}.` : `Does not match ${other.name}.`);
  const within = first.layer && first.name.startsWith(first.layer);
  const name = within ? first.name.slice(first.layer.length).replace(/^[./]/, "") : first.name;
  const what = new Set([kindName(first.kind), name].filter(Boolean));
  return say(
    h(
      "b",
      {},
      `First differs from ${other.name}`,
      first.step != null && ` at step ${count(first.step)}`,
    ),
    first.layer != null && [" in ", layerLink(first.layer, "divergence layer")],
    ` (${[...what].join(" ")})`,
    first.reason && `: ${first.reason}`,
  );
}
