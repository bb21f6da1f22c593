// The About tab: how a run was recorded, what is missing from it, and the keys.

import { h } from "../dom.js";
import { plain } from "../format.js";

const RECORDING = {
  framework: "Framework",
  models: "Models",
  optimizers: "Optimizers",
  grad: "Gradients are taken",
};
const MISSING = {
  gaps: "Gaps",
  unobserved: "Not observed",
  thinned: "Thinned steps",
  damaged: "Damaged files",
};
const KEYS = [
  ["Drag, or + and −", "Zoom into a range of steps"],
  ["Double-click a curve, or 0", "Show all steps"],
  ["Arrow keys", "Move a plot's cursor; with Shift, ten times as far"],
  ["Click a heatmap, or Enter", "Open that row's layer"],
  ["/", "Find a module"],
];

const entries = (value) => [value ?? []].flat().map(plain).filter(Boolean);

function section(title, rows) {
  const items = rows.map(([term, lines]) => [
    h("dt", {}, term),
    h("dd", {}, lines.length ? lines.map((line) => h("div", {}, line)) : "none"),
  ]);
  return h("section.card.about", {}, h("h3", {}, title), h("dl", {}, items));
}

/**
 * Return a warning for the Overview tab, so that a damaged or patchy run does not pass for a whole
 * one.
 */
export function missingNote({ meta }) {
  const kinds = ["damaged", "gaps"].filter((key) => entries(meta[key]).length);
  if (!kinds.length) return null;
  const what = kinds.map((key) => MISSING[key].toLowerCase()).join(" and ");
  return h("p.finding.warning", {}, `This run has ${what}. The About tab lists them.`);
}

export function aboutView({ run }) {
  const rows = (titles) =>
    Object.entries(titles)
      .filter(([key]) => key !== "grad" || run.meta.grad)
      .map(([key, title]) => [title, entries(run.meta[key])]);
  return [
    section("Recording", rows(RECORDING)),
    section("What is missing", rows(MISSING)),
    section(
      "Pointer and keys",
      KEYS.map(([keys, effect]) => [keys, [effect]]),
    ),
  ];
}
