// Filters and sorts the list of runs.

import { settingOf } from "./widgets/settings.js";

const FIGURES = ["steps", "loss", "val_loss", "best_val_loss"];
const TEXTS = ["status", "finding", "severity", "layer", "created"];
const PREFIX = "hparams.";
const TESTS = {
  "=": (order) => order === 0,
  "!=": (order) => order !== 0,
  "<": (order) => order < 0,
  "<=": (order) => order <= 0,
  ">": (order) => order > 0,
  ">=": (order) => order >= 0,
};
const collator = new Intl.Collator("en", { sensitivity: "base" });
const NUMBER = /(\d+(?:\.\d+)?(?:e-\d+)?)/;

const isFixed = (column) => column === "run" || FIGURES.includes(column) || TEXTS.includes(column);

/** Return a setting's column: its name, with a prefix if that could be another's. */
export const columnOf = (name) => (isFixed(name) || name.startsWith(PREFIX) ? PREFIX + name : name);

/** Return a run's value in a column, or null. */
export function valueOf(run, column) {
  if (!isFixed(column)) return settingOf(run, column.replace(/^hparams\./, ""));
  const value = column === "run" ? run.name : run[column];
  // JSON carries NaN and the infinities as text.
  return FIGURES.includes(column) && value != null ? Number(value) : value;
}

/** Return whether a run has a finding, or did not end well, even if it is not diagnosed yet. */
export const needsAttention = (run) =>
  Boolean(run.finding) ||
  !["finished", "running", "exited"].includes(run.status) ||
  !Number.isFinite(valueOf(run, "loss") ?? 0);

/** Compare two texts, with "run-2" before "run-10", and "lr-3e-4" before "lr-0.001". */
function compareTexts(a, b) {
  const [ours, theirs] = [a.split(NUMBER), b.split(NUMBER)];
  const orders = ours
    .slice(0, theirs.length)
    .map((part, i) => (i % 2 && part - theirs[i]) || collator.compare(part, theirs[i]));
  return orders.find(Boolean) ?? ours.length - theirs.length;
}

/** Compare two values, with numbers before text. */
function compare(a, b) {
  const [x, y] = [a, b].map((value) => typeof value === "number");
  if (x && y) return a === b ? 0 : a - b;
  return y - x || compareTexts(String(a), String(b));
}

/** Return whether a run fits one term: a comparison such as `lr>0.01`, or a word to look for. */
function fits(run, term) {
  const [, column, operator, text] = term.match(/^(.+?)(<=|>=|!=|=|<|>)(.+)$/) ?? [];
  const value = column === undefined ? null : valueOf(run, column);
  if (value == null) {
    const texts = [run.name, run.status, run.finding, run.layer, ...Object.values(run.hparams)];
    const holds = (each) => String(each ?? "").toLowerCase().includes(term.toLowerCase());
    return texts.some(holds) || operator === "!=";
  }
  const order = typeof value === "number" ? compare(value, Number(text)) : compare(value, text);
  return TESTS[operator](order);
}

/** Return the runs that fit every term of a filter. */
export function filtered(runs, filter = "") {
  const terms = filter.replace(/\s*(<=|>=|!=|=|<|>)\s*/g, "$1").split(/\s+/);
  return runs.filter((run) => terms.every((term) => fits(run, term)));
}

/** Return the runs in a column's order, with NaN and no value last. By default, the worst first. */
export function sorted(runs, column, descending) {
  if (column === undefined) {
    const rank = (run) => (run.severity === "error" ? 0 : needsAttention(run) ? 1 : 2);
    return [...runs].sort((a, b) => rank(a) - rank(b));
  }
  const lacks = (value) => value == null || Number.isNaN(value);
  return [...runs].sort((first, second) => {
    const [a, b] = [valueOf(first, column), valueOf(second, column)];
    if (lacks(a) || lacks(b)) return lacks(a) - lacks(b);
    return descending ? compare(b, a) : compare(a, b);
  });
}
