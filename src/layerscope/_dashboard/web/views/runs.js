// The list of runs, which is the first page when a folder holds several.

import { empty, h, stable } from "../dom.js";
import { count, number, onset, plural } from "../format.js";
import { runCurves } from "../plots/run-curves.js";
import { columnOf, filtered, needsAttention, sorted, valueOf } from "../run-query.js";
import { go, hashWith, readState } from "../url-state.js";
import { link, select, textBox } from "../widgets/controls.js";
import { title } from "../widgets/findings.js";
import { statusChip } from "../widgets/header.js";
import { settingOf, settingText } from "../widgets/settings.js";

const LOSSES = { loss: "Loss", val_loss: "Val. loss", best_val_loss: "Best val." };
const SETTINGS = [
  [null, "that differ"],
  ["all", "all"],
];
const SHOWN = [
  [null, "all runs"],
  ["broken", "broken or cut short"],
  ["sound", "no fault found"],
];
// More would push the losses off the screen.
const SETTINGS_BEFORE_LOSSES = 3;
const dates = new Intl.DateTimeFormat(undefined, { dateStyle: "short", timeStyle: "short" });
// A redraw replaces the table, which must not jump back to its top.
let scrolled = [0, 0];

function started(created) {
  const date = new Date(created ?? NaN);
  return Number.isNaN(date.getTime()) ? "–" : dates.format(date);
}

/** Return the ids of the runs that are chosen to be drawn. */
function chosenIds({ draw }) {
  try {
    return new Set(JSON.parse(draw));
  } catch {
    return new Set();
  }
}

/** Return a checkbox that adds runs to those that are drawn, or takes them away. */
function drawBox(label, runs, chosen) {
  const onchange = ({ target }) => {
    const ids = chosenIds(readState());
    for (const { id } of runs) target.checked ? ids.add(id) : ids.delete(id);
    go({ draw: ids.size ? JSON.stringify([...ids]) : null });
  };
  const checked = runs.length > 0 && runs.every(({ id }) => chosen.has(id));
  const names = { "aria-label": label, title: label, "data-key": label };
  return h("input", { type: "checkbox", checked, onchange, ...names });
}

/** Return what the diagnosis says of a run. Only one that was checked in full is called healthy. */
function verdict(run) {
  if (!run.verdict) return "Not diagnosed yet…";
  if (!run.finding) {
    const isClear = run.all_clear && !needsAttention(run);
    const text = run.verdict + (run.status === "running" && isClear ? " so far" : "");
    return h(isClear ? "span.healthy" : "span", {}, text);
  }
  const where = run.layer ? ` in layer ${run.layer}` : "";
  const finding = { kind: run.finding, step: run.finding_step, in_loss: run.in_loss };
  const when = finding.step == null ? "" : ` ${onset(finding)}`;
  const message = h("p", { title: run.message }, run.message);
  return [h("b", {}, title(finding)), where + when, message];
}

/** Return the columns, each with the `key` that sorts by it, a `label`, a `style` and a `cell`. */
function columnsOf(runs, settings, theme) {
  const open = (run) =>
    h("a", { href: hashWith({ run: run.id, theme }, {}), "data-key": run.id }, run.name);
  const figure = (key, label, format, style = "number") => {
    const cell = (run) => (valueOf(run, key) == null ? null : format(valueOf(run, key)));
    return { key, label, style, cell, isLabelled: true };
  };
  const setting = (name) => ({
    ...figure(columnOf(name), columnOf(name), settingText, "number.setting"),
    hint: (run) => settingText(settingOf(run, name), true),
  });
  const losses = Object.entries(LOSSES).filter(([key]) => runs.some((run) => run[key] != null));
  return [
    { key: "run", label: "Run", style: "run", cell: open },
    { key: "status", label: "Status", style: "state", cell: (run) => statusChip(run.status) },
    { key: "finding", label: "Finding", style: "verdict", cell: verdict },
    ...settings.slice(0, SETTINGS_BEFORE_LOSSES).map(setting),
    figure("steps", "Steps", count),
    ...losses.map(([key, label]) => figure(key, label, number)),
    ...settings.slice(SETTINGS_BEFORE_LOSSES).map(setting),
    { key: "created", label: "Started", style: "started", cell: (run) => started(run.created) },
  ];
}

function heading({ key, label, style }, state) {
  const order = state.sort === key && (state.descending ? "descending" : "ascending");
  // A third click goes back to the usual order.
  const sort = order === "descending" ? null : key;
  const changes = { sort, descending: order === "ascending" ? 1 : null };
  const control = link("a", changes, { "data-key": `sort ${key}` }, label);
  return h(`th.${style}`, { "aria-sort": order }, control);
}

function row(run, columns, chosen) {
  const cells = columns.map(({ label, style, cell, hint, isLabelled }) => {
    const content = cell(run);
    const attributes = { "data-label": isLabelled && label, title: hint?.(run) };
    return h(`td.${style}${content == null ? ".absent" : ""}`, attributes, content ?? "–");
  });
  const tone = run.severity ?? (needsAttention(run) && "warning");
  const box = h("td", {}, !run.error && drawBox(`Draw ${run.name}`, [run], chosen));
  return h(tone ? `tr.${tone}` : "tr", {}, box, cells);
}

function table(runs, columns, chosen, state) {
  const readable = runs.filter((run) => !run.error);
  const all = h("th", {}, drawBox("Draw all these runs", readable, chosen));
  const headings = columns.map((column) => heading(column, state));
  const rows = runs.map((run) => row(run, columns, chosen));
  const onscroll = ({ target }) => (scrolled = [target.scrollLeft, target.scrollTop]);
  const card = h(
    "div.card.run-list",
    { onscroll },
    h("table", {}, h("thead", {}, h("tr", {}, all, headings)), h("tbody", {}, rows)),
    !runs.length && empty("No run fits", "Try a word, or a comparison such as lr>0.01."),
  );
  new ResizeObserver((_, observer) => {
    card.scrollTo(...scrolled);
    observer.disconnect();
  }).observe(card);
  return stable(card);
}

function titleBar({ root, runs }, shown) {
  const broken = runs.filter((run) => run.finding).length;
  const waiting = runs.filter((run) => !run.verdict).length;
  const facts = [
    plural(runs.length, "run"),
    broken > 0 && `${count(broken)} with a finding`,
    waiting > 0 && `${count(waiting)} not diagnosed yet`,
    shown.length < runs.length && `${count(shown.length)} shown`,
  ];
  const text = facts.filter(Boolean).join(", ");
  return h("div.title", {}, h("h2", {}, text), h("span.subtitle", {}, root));
}

function toolbar(state) {
  const hint = { class: "run-filter", placeholder: "Filter, as in: adam lr>0.01 loss<1" };
  return stable(
    h(
      "div.toolbar",
      {},
      textBox("Filter the runs", "filter", state.filter, hint),
      select("Show", "show", SHOWN, state.show),
      select("Settings", "settings", SETTINGS, state.settings),
    ),
  );
}

export async function runsView(listing, state) {
  if (!listing.runs.length) {
    const [watch, demo] = ["layerscope.watch(model, optimizer)", "layerscope demo"].map((text) =>
      h("code", {}, text),
    );
    const advice = ["Record one with ", watch, ", or try ", demo, ". New runs appear here."];
    return [empty(`No runs in ${listing.root}`, advice)];
  }
  const fits = (run) =>
    state.show === "broken"
      ? needsAttention(run)
      : state.show !== "sound" || (run.verdict && !needsAttention(run));
  const shown = sorted(
    filtered(listing.runs, state.filter).filter(fits),
    state.sort,
    state.descending,
  );
  // Of all the runs, so that a filter does not take away the column that it is about.
  const settings = state.settings === "all" ? listing.settings : listing.differing;
  const columns = columnsOf(listing.runs, settings, state.theme);
  const chosen = chosenIds(state);
  const byId = new Map(listing.runs.map((run) => [run.id, run]));
  // In the order of their choice, so that each keeps its colour as more are added.
  const drawn = [...chosen].map((id) => byId.get(id)).filter(Boolean);
  return [
    titleBar(listing, shown),
    toolbar(state),
    table(shown, columns, chosen, state),
    drawn.length
      ? await runCurves(listing, drawn, state)
      : h("p.note", {}, "Tick any number of runs to draw their losses together."),
  ];
}
