// The hyperparameters of the runs in the list, and the card with which a comparison begins.

import { h, stable } from "../dom.js";
import { number } from "../format.js";

export const settingOf = (run, name) =>
  Object.hasOwn(run.hparams, name) ? run.hparams[name] : null;

/** Format a setting. A fraction is rounded, unless it is wanted `exact`. */
export const settingText = (value, exact) =>
  typeof value === "number" && !exact && !Number.isInteger(value)
    ? number(value)
    : String(value ?? "–");

const hasSettings = (run) => Object.keys(run.hparams).length > 0;

/** Return those of the listing's differing settings that also differ among some of its runs. */
export function differingAmong(listing, runs) {
  const known = runs.filter(hasSettings);
  return listing.differing.filter(
    (name) => new Set(known.map((run) => settingOf(run, name))).size > 1,
  );
}

/** Return the card of the settings in which the runs with these ids differ. */
export function settingsPanel(listing, ids) {
  const runs = ids.map((id) => listing.runs.find((run) => run.id === id));
  if (!runs.every(Boolean) || !runs.some(hasSettings)) return null;
  const names = differingAmong(listing, runs);
  if (!names.length) {
    const bare = runs.find((run) => !hasSettings(run));
    const text = bare ? `${bare.name} has no settings to compare.` : "No setting differs.";
    return h("p.note", {}, text);
  }
  const head = ["Settings that differ", ...runs.map((run) => run.name)];
  const rows = names.map((name) => [
    name,
    ...runs.map((run) => settingText(settingOf(run, name), true)),
  ]);
  const line = (tag, texts) => h("tr", {}, ...texts.map((text) => h(tag, {}, text)));
  const body = rows.map((texts) => line("td", texts));
  const table = h("table", {}, h("thead", {}, line("th", head)), h("tbody", {}, body));
  return stable(h("section.card.differences", {}, table));
}
