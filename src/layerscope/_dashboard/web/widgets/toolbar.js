// The row of controls above the plots: the statistic, the axis, tags and the range of steps.

import { h, stable } from "../dom.js";
import { count, statName } from "../format.js";
import { SERIES_COLOURS } from "../plots/colours.js";
import { resetZoom } from "../plots/interaction.js";
import { go } from "../url-state.js";
import { field, named, select, textBox } from "./controls.js";

const MOST_IN_MENU = 200;

/** Return the statistics that a kind has. */
export function statsOf(run, kind) {
  if (kind === "custom") return ["mean"];
  const common = run.stats.filter((stat) => stat !== "ratio");
  return kind === "update" ? [...common, "ratio"] : common;
}

export const statSelect = (stats, stat) =>
  select("Statistic", "stat", named(stats, statName), stat);

export const axisSelect = ({ state }) =>
  select("Axis", "y", [[null, "automatic"], ...named(["log", "linear"])], state.y);

/** Return the buttons that turn through a tag's values, if there are more than can be drawn. */
function valuePager({ tagValues, drawn, skipped }) {
  if (drawn.length === tagValues.length) return null;
  const turn = (text, label, skip, disabled) => {
    const onclick = () => go({ skip: skip > 0 ? skip : null });
    return h("button", { onclick, disabled, "aria-label": label, "data-key": label }, text);
  };
  const end = skipped + drawn.length;
  return h(
    "span.field",
    {},
    h("span", {}, `Values ${count(skipped + 1)}–${count(end)} of ${count(tagValues.length)}`),
    turn("‹", "Earlier values", skipped - SERIES_COLOURS, skipped === 0),
    turn("›", "Later values", end, end === tagValues.length),
  );
}

function onlyControl({ tagValues, only }) {
  if (tagValues.length > MOST_IN_MENU) {
    const box = textBox("Only", "value", only?.value, { class: "filter", placeholder: "a value" });
    return field("Only", box);
  }
  const values = new Set([...tagValues, ...(only ? [only.value] : [])]);
  return select("Only", "value", [[null, "all"], ...named([...values])], only?.value);
}

function tagControls(page) {
  const tags = Object.keys(page.run.tags);
  if (!tags.length) return null;
  const options = [[null, "nothing"], ...named(tags)];
  return [
    select("Split by", "tag", options, page.tag, { value: null, skip: null }),
    page.tag && [onlyControl(page), !page.only && valuePager(page)],
  ];
}

function zoomControls({ zoomed, range }) {
  const box = (key) =>
    textBox(`${key} step`, key, zoomed ? range[key] : null, {
      class: "step",
      inputmode: "numeric",
      placeholder: key,
    });
  const reset = h(
    "button",
    { onclick: resetZoom, disabled: !zoomed, title: "Drag across a plot to zoom" },
    "Reset zoom",
  );
  return h(
    "span.zoom",
    {},
    field("Steps", h("span.zoom", {}, box("first"), "–", box("last"))),
    reset,
  );
}

/** Return a toolbar with a view's own controls, followed by those for tags and zooming. */
export const toolbar = (page, ...controls) =>
  stable(h("div.toolbar", {}, controls, tagControls(page), zoomControls(page)));
