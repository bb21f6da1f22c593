// Formats numbers and names for people to read.

/**
 * Format a number with a few significant digits, in scientific notation if it is large or small.
 */
export function number(value, digits = 4) {
  if (value == null) return "–";
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "Inf");
  const size = Math.abs(value);
  const rounded = Number(value.toPrecision(digits));
  if (size === 0 || (size >= 1e-3 && size < 1e5)) return String(rounded);
  return rounded.toExponential().replace("e+", "e");
}

export const count = (value) => value.toLocaleString("en-US");

export const plural = (n, noun) => `${count(n)} ${noun}${n === 1 ? "" : "s"}`;

export const span = (lo, hi) => (lo === hi ? number(lo) : `${number(lo)} to ${number(hi)}`);

export const steps = (first, last) =>
  first === last ? `step ${count(first)}` : `steps ${count(first)}–${count(last)}`;

export const layerName = (layer) => layer || "(model)";

/** Return the words for a step with no data, among those that the page's tag lets through. */
export const notRecorded = ({ only }) =>
  only ? `not recorded for ${only.tag} = ${only.value}` : "not recorded";

/** Return when a finding began or, for the end of a run, when that came. */
export const onset = ({ kind, step }) =>
  `${["crashed", "interrupted"].includes(kind) ? "at" : "from"} step ${count(step ?? 0)}`;

export const ESTIMATED = "~ estimated from a sample";

/** Whether a tensor's values, or those of one statistic, are scaled up from a sample. */
export const isEstimated = (run, kind, name, stat) =>
  !run.exact_stats.includes(stat) &&
  Boolean(run.tensors[kind]?.some((tensor) => tensor.estimated && tensor.name === name));

export const words = (name) => name.replaceAll("_", " ");

export const sentence = (text) => text.charAt(0).toUpperCase() + text.slice(1);

const KINDS = {
  grad: "gradient",
  activation_grad: "activation gradient",
  input_grad: "input gradient",
  custom: "custom metric",
};
const STATS = {
  rms: "RMS",
  std: "standard deviation",
  abs_max: "largest magnitude",
  abs_mean: "mean magnitude",
  zero_share: "share of zeros",
  dead_share: "share of dead units",
  non_finite: "NaN and Inf",
  count: "number of elements",
  zeros: "number of zeros",
  nans: "number of NaNs",
  infs: "number of infinities",
  ratio: "ratio to weight",
};

export const kindName = (kind) => KINDS[kind] ?? words(kind);

export const statName = (stat) => STATS[stat] ?? words(stat);

/** Format any value from a run's notes or a finding's evidence on one line. */
export function plain(value) {
  if (typeof value === "number") return Number.isSafeInteger(value) ? count(value) : number(value);
  if (Array.isArray(value)) return value.map(plain).join(", ");
  if (value && typeof value === "object") {
    return Object.entries(value)
      .map(([key, item]) => (key && `${words(key)}: `) + plain(item))
      .join("; ");
  }
  return String(value ?? "–");
}
