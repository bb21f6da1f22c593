// The bar at the top of the page: the run's name and status, the tabs, a run to compare with, and
// the theme.

import { h, stable } from "../dom.js";
import { steps } from "../format.js";
import { keepingEnd } from "../names.js";
import { go, hashWith } from "../url-state.js";
import { link, select } from "./controls.js";

const TABS = {
  overview: "Overview",
  layer: "Layer",
  signals: "Signals",
  tensor: "Tensors",
  metrics: "Metrics",
  timing: "Timing",
  about: "About",
};

/** Return the names of the tabs that a run has. */
export const tabsOf = (run) =>
  Object.keys(TABS).filter((name) => name !== "signals" || run.signals.length > 0);

export const statusChip = (status) => h("span.status", { "data-status": status }, status);

function runParts({ run, other, view }, runs) {
  const tabs = tabsOf(run).map((name) => {
    const attributes = { "aria-current": name === view && "page", "data-key": name };
    return link("a", { view: name }, attributes, TABS[name]);
  });
  const candidates = runs
    .filter(({ id, error }) => id !== run.id && !error)
    .map(({ id, name }) => [id, name]);
  return [
    stable(h("h1", { title: run.name }, keepingEnd(run.name, 8))),
    stable(statusChip(run.status)),
    h(
      "span.extent",
      {},
      run.last_step == null ? "no steps yet" : steps(run.first_step, run.last_step),
    ),
    stable(h("nav", { "aria-label": "Views" }, tabs)),
    candidates.length > 0 &&
      stable(select("Compare with", "other", [[null, "no run"], ...candidates], other?.id, {}, 105)),
  ];
}

/** Return the header's elements. `page` is undefined when no run is on show. */
export function header(state, runs, page) {
  const next = document.documentElement.dataset.theme === "dark" ? "light" : "dark";
  const home = { href: hashWith({ theme: state.theme }, {}), "data-key": "home" };
  const theme = {
    onclick: () => go({ theme: next }),
    "data-key": "theme",
    "aria-label": `Use the ${next} theme`,
  };
  return [
    stable(h("a.brand", home, "layerscope")),
    page && runs.length > 1 && stable(h("a.crumb", { ...home, "data-key": "runs" }, "Runs")),
    ...(page ? runParts(page, runs) : []),
    stable(h("button.theme", theme, next === "dark" ? "Dark" : "Light")),
  ];
}
