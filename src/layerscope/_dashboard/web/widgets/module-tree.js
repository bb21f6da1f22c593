// The searchable tree of the model's modules, beside the views.

import { h } from "../dom.js";
import { layerName } from "../format.js";
import { keepingEnd } from "../names.js";
import { isWithin } from "../plots/heatmap.js";
import { go, toLayer } from "../url-state.js";

const OPEN_UP_TO = 60;
const list = h("div.branches", { role: "tree", "aria-label": "Modules", onkeydown });
const search = h("input", {
  type: "search",
  placeholder: "Find a module  ( / )",
  "aria-label": "Find a module",
  oninput: draw,
  onkeydown: (event) => {
    if (event.key === "ArrowDown") list.querySelector("[role=treeitem]")?.focus();
    if (event.key === "Enter") list.querySelector(".match")?.click();
  },
});
let shown = { nodes: [] };
let opened = new Map();

export const treeElements = [search, list];

export const focusSearch = () => search.focus();

/**
 * Return the tree's nodes in reading order. Containers that the run does not list are filled in.
 */
function build(run) {
  const root = { layer: "", label: layerName(""), depth: 0, children: [] };
  const nodes = new Map([["", root]]);
  function nodeOf(layer) {
    if (!nodes.has(layer)) {
      const cut = Math.max(layer.lastIndexOf("."), layer.lastIndexOf("/"));
      const parent = nodeOf(layer.slice(0, Math.max(cut, 0)));
      const node = {
        layer,
        label: layer.slice(cut + 1),
        depth: parent.depth + 1,
        parent,
        children: [],
      };
      parent.children.push(node);
      nodes.set(layer, node);
    }
    return nodes.get(layer);
  }
  for (const { layer, type } of run.layers) nodeOf(layer).type = type;
  for (const { layer } of Object.values(run.tensors).flat()) nodeOf(layer ?? "");
  const flatten = (node) => [node, ...node.children.flatMap(flatten)];
  return flatten(root);
}

/**
 * Whether a node is unfolded: as the user left it, or else if the tree is small or the node leads
 * to the selected or the faulty layer.
 */
function isOpen({ layer, depth }) {
  const leadsTo = (target) => target != null && target !== layer && isWithin(target, layer);
  const byDefault = depth === 0 || shown.nodes.length <= OPEN_UP_TO;
  return opened.get(layer) ?? (byDefault || leadsTo(shown.selected) || leadsTo(shown.faulty));
}

function toggle(node, open) {
  opened.set(node.layer, open);
  draw();
}

function item(node, open, matches) {
  const parent = node.children.length > 0;
  const fold = (event) => {
    event.stopPropagation();
    toggle(node, !open);
  };
  const element = h(
    matches ? "div.branch.match" : "div.branch",
    {
      role: "treeitem",
      tabindex: -1,
      title: layerName(node.layer),
      "aria-level": node.depth + 1,
      "aria-selected": String(node.layer === shown.selected),
      "aria-expanded": parent && String(open),
      style: { paddingLeft: `${node.depth * 9}px` },
      onclick: () => go(toLayer(node.layer)),
    },
    h("span.twist", { onclick: parent && fold }),
    h("span.label", {}, keepingEnd(node.label, 4)),
    node.layer === shown.faulty &&
      h(`span.flag.${shown.severity}`, { title: "The finding's layer" }, "!"),
    h("span.type", {}, h("span", {}, node.type)),
  );
  return Object.assign(element, { node });
}

/** Draw the visible nodes, and return the one that takes the keyboard's focus. */
function draw() {
  const query = search.value.trim().toLowerCase();
  const matches = (node) =>
    query && `${node.layer} ${node.type ?? ""}`.toLowerCase().includes(query);
  const holdsMatch = (node) => matches(node) || node.children.some(holdsMatch);
  const unfolded = (node) => !node.parent || (isOpen(node.parent) && unfolded(node.parent));
  const focused = list.contains(document.activeElement) && document.activeElement.node?.layer;
  const items = shown.nodes
    .filter(query ? holdsMatch : unfolded)
    .map((node) => item(node, Boolean(query) || isOpen(node), matches(node)));
  list.replaceChildren(...(items.length ? items : [h("p.note", {}, "No module matches.")]));
  const find = (layer) => items.find(({ node }) => node.layer === layer);
  const entry = find(focused) ?? find(shown.selected) ?? find(shown.faulty) ?? items[0];
  entry?.setAttribute("tabindex", 0);
  if (focused !== false) entry?.focus();
  return entry;
}

function onkeydown(event) {
  const { target } = event;
  const open = target.getAttribute("aria-expanded");
  const parent = () => [...list.children].find(({ node }) => node === target.node.parent);
  const action = {
    ArrowDown: () => target.nextElementSibling?.focus(),
    ArrowUp: () => (target.previousElementSibling ?? search).focus(),
    ArrowRight: () => open === "false" && toggle(target.node, true),
    ArrowLeft: () => (open === "true" ? toggle(target.node, false) : parent()?.focus()),
    Enter: () => target.click(),
  }[event.key];
  if (!action || event.altKey || !target.node) return;
  event.preventDefault();
  action();
}

/** Redraw the tree if the run, the selected layer or the finding has changed. */
export function updateTree({ run, state, view, finding }) {
  const selected = view === "layer" ? (state.layer ?? finding?.layer) : undefined;
  const nodes = build(run);
  const key = JSON.stringify([run.id, nodes.length, selected, finding?.layer, finding?.severity]);
  if (key === shown.key) return;
  if (run.id !== shown.id) opened = new Map();
  shown = { key, id: run.id, nodes, selected, faulty: finding?.layer, severity: finding?.severity };
  draw()?.scrollIntoView({ block: "nearest" });
}
