// The dashboard's entry point. It draws the view that the URL's hash asks for, and polls the server
// to follow a run that is still being written.
//
// Every choice of the user's changes the hash, which calls `draw`. That builds a `page` object,
// passes it to one view, and puts the elements that the view returns on the screen.
//
//   url-state.js      reads and changes the hash
//   page-context.js   builds `page`: the run, its findings, and the steps and tag in view
//   source.js         gets an answer from the server, or in a report from embedded.js
//   answer-cache.js   keeps recent answers
//   embedded.js       answers the server's routes from the data inside a report
//   run-query.js      filters and sorts the list of runs
//   dom.js            builds elements
//   format.js         formats numbers and names
//   names.js          fits long names into little room
//   views/            one file for each tab, and one for the list of runs
//   plots/            curves, heatmaps, distributions and tensor pictures, and what they share
//   widgets/          the header, toolbar, form controls, tree of modules and findings
//   vendor/           uPlot, which draws the curves

import { empty, failure, h, patch } from "./dom.js";
import { loadPage } from "./page-context.js";
import { suspendTooltip } from "./plots/tooltip.js";
import { get, isReport } from "./source.js";
import { choose, hashWith, readState } from "./url-state.js";
import { aboutView } from "./views/about.js";
import { layerView } from "./views/layer.js";
import { metricsView } from "./views/metrics.js";
import { overviewView } from "./views/overview.js";
import { runsView } from "./views/runs.js";
import { signalsView } from "./views/signals.js";
import { tensorView } from "./views/tensor.js";
import { timingView } from "./views/timing.js";
import { header, tabsOf } from "./widgets/header.js";
import { focusSearch, treeElements, updateTree } from "./widgets/module-tree.js";
import { settingsPanel } from "./widgets/settings.js";

const VIEWS = {
  overview: overviewView,
  layer: layerView,
  signals: signalsView,
  tensor: tensorView,
  metrics: metricsView,
  timing: timingView,
  about: aboutView,
};
const POLL_MS = 2000;
// A run that has ended is looked at less often, in case it is resumed.
const IDLE_POLLS = 5;
const [top, main, tree, connection] = ["header", "main", "tree", "connection"].map((id) =>
  document.getElementById(id),
);
const prefersDark = matchMedia("(prefers-color-scheme: dark)");
const details = new Map();
let listing;
let latestDraw = 0;
let shown = {};

/** Fetch the list of runs. The server diagnoses them all only while the list `isShown`. */
const getListing = (isShown) => get("/api/runs", { findings: isShown ? 1 : null });

/** Return the server's description of a run, which is fetched only once. */
async function runDetails(id) {
  if (!details.has(id)) details.set(id, { ...(await get("/api/run", { run: id })), id });
  return details.get(id);
}

/** Fetch all that the URL's state needs, and return the view's `content` and its `page`. */
async function buildView(state) {
  listing ??= await getListing(state.run === undefined);
  const id = state.run ?? (listing.runs.length === 1 ? listing.runs[0].id : undefined);
  if (id === undefined) return { content: await runsView(listing, state) };
  // Named in the URL, so that it stays on show when a second run appears.
  if (state.run === undefined && !isReport) history.replaceState(null, "", hashWith({ run: id }));
  const ids = state.other == null ? [id] : [id, state.other];
  const [run, other] = await Promise.all(ids.map(runDetails));
  const view = choose(tabsOf(run), state.view);
  const page = await loadPage(state, view, run, other, draw);
  const settings = other && view === "overview" && settingsPanel(listing, ids);
  return { page, ids, content: [settings, ...(await VIEWS[view](page))] };
}

/** Return the content that takes the place of a view that failed. */
function errorView(error, { theme }) {
  const home = h("a", { href: hashWith({ theme }, {}) }, "Back to the start");
  return { content: [failure(error), empty("This cannot be shown", home)] };
}

/** Draw the whole page from the URL's state. If a later draw has begun, this one is dropped. */
async function draw() {
  const turn = ++latestDraw;
  const state = readState();
  document.documentElement.dataset.theme = choose(
    ["light", "dark"],
    state.theme,
    prefersDark.matches && "dark",
  );
  main.setAttribute("aria-busy", "true");
  const { page, ids, content } = await buildView(state).catch((error) => errorView(error, state));
  if (turn !== latestDraw) return;
  const place = JSON.stringify([ids?.[0], page?.view, state.layer, state.signal]);
  const sameView = place === shown.place;
  const scrolled = sameView ? main.scrollTop : 0;
  shown = { place, ids };
  document.title = page ? `${page.run.name} · layerscope` : "layerscope";
  tree.hidden = !page;
  const resumeTooltip = suspendTooltip();
  patch(top, header(state, listing?.runs ?? [], page), sameView);
  patch(main, content, sameView);
  if (page) updateTree(page);
  main.scrollTop = scrolled;
  if (sameView) resumeTooltip();
  main.setAttribute("aria-busy", "false");
}

/**
 * Ask the server what has changed, and return whether any of it is on show. A `thorough` refresh
 * also checks finished runs and the list of runs.
 */
async function refresh(thorough) {
  const { ids } = shown;
  const due = (ids ?? []).filter((id) => thorough || details.get(id).status === "running");
  const changes = due.map(async (id) => {
    const [old, run] = [details.get(id), await get("/api/run", { run: id })];
    details.set(id, { ...run, id });
    return run.version !== old.version;
  });
  const changed = (await Promise.all(changes)).includes(true);
  if (ids && !thorough) return changed;
  const onShow = () => JSON.stringify(ids ? listing.runs.map(({ id }) => id) : listing);
  const before = onShow();
  listing = await getListing(!ids);
  return changed || onShow() !== before;
}

/** Poll the server for ever, and redraw whenever a run on show has changed. */
async function pollForChanges(polls) {
  // A redraw would cut a drag short, or overtake the draw that the user is waiting for.
  const occupied = () => main.matches(":active, [aria-busy=true]");
  if (!document.hidden && !occupied()) {
    try {
      shown.stale =
        (await refresh(polls % IDLE_POLLS === 0 || !connection.hidden)) ||
        shown.stale ||
        !connection.hidden;
      connection.hidden = true;
      if (shown.stale && !occupied()) await draw();
    } catch (error) {
      connection.textContent = error.message;
      connection.hidden = false;
    }
  }
  setTimeout(pollForChanges, POLL_MS, polls + 1);
}

tree.append(...treeElements);
addEventListener("hashchange", draw);
prefersDark.addEventListener("change", draw);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || event.target.matches("input, select")) return;
  event.preventDefault();
  focusSearch();
});
draw();
if (!isReport) setTimeout(pollForChanges, POLL_MS, 1);
