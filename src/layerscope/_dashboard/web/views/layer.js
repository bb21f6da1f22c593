// The Layer tab: a curve for each of one layer's tensors, and the distribution of one of them. A
// module that holds others also gets their heatmap.

import { empty, h, orFailure, stable } from "../dom.js";
import { kindName, layerName, plural, sentence, statName } from "../format.js";
import { wrapping } from "../names.js";
import { curvePanel } from "../plots/curves.js";
import { distributionPanels } from "../plots/distribution.js";
import { heatmapCard, heatmapPanel, isWithin, tensorLabels } from "../plots/heatmap.js";
import { choose, go, toSignal } from "../url-state.js";
import { field, link } from "../widgets/controls.js";
import { divergencePanel } from "../widgets/findings.js";
import { axisSelect, statSelect, statsOf, toolbar } from "../widgets/toolbar.js";
import { heatmapChoice } from "./overview.js";

const MOST_CURVES = 24;
// These go above the distribution, so that both are in view on a laptop.
const FIRST_CURVES = 3;
const KIND_ORDER = [
  "input",
  "activation",
  "activation_grad",
  "input_grad",
  "weight",
  "grad",
  "update",
];

/** Return a layer's own tensors, those of `leadingKind` first. */
const tensorsOf = (run, layer, leadingKind) =>
  [...new Set([leadingKind, ...KIND_ORDER, ...run.kinds])]
    .filter((kind) => run.kinds.includes(kind))
    .flatMap((kind) => run.tensors[kind].map((tensor) => ({ ...tensor, kind })))
    .filter((tensor) => tensor.layer === layer);

/** Return a tensor's name without its layer's, which the page's title already gives. */
const shortName = ({ name, layer }) =>
  name.startsWith(layer) ? name.slice(layer.length).replace(/^[./]/, "") : name;

function tensorTitle(tensor) {
  const [kind, name] = [sentence(kindName(tensor.kind)), shortName(tensor)];
  if (tensor.kind === "custom") return tensor.name;
  if (tensor.kind === "weight" || tensor.kind === "buffer") return sentence(name);
  return name === "" || name.startsWith("[") ? `${kind} ${name}`.trim() : `${kind} of ${name}`;
}

function title({ run, finding }, layer) {
  const { type, parameters } = run.layers.find((entry) => entry.layer === layer) ?? {};
  const facts = [type, parameters > 0 && plural(parameters, "parameter")].filter(Boolean);
  const fault =
    finding?.layer === layer &&
    h(`div.finding.${finding.severity}`, {}, h("p", {}, wrapping(finding.message)));
  const name = h(
    "div.title",
    {},
    h("h2.name", {}, wrapping(layerName(layer))),
    h("span.subtitle", {}, facts.join(" · ")),
  );
  const signals = run.signals
    .filter(({ layers }) => layers.includes(layer))
    .map((signal) => link("a.chip", toSignal(signal.name, layer), {}, signal.title));
  return [name, fault, signals.length > 0 && h("div.more", {}, "Signals:", signals)];
}

/** Return the menu that chooses whose distribution is shown. */
function tensorPicker({ run }, tensors, chosen) {
  const onchange = ({ target }) => {
    const { kind, name } = tensors[target.selectedIndex];
    go({ of: kind, name, index: null });
  };
  const options = tensors.map((tensor) =>
    h("option", { selected: tensor === chosen }, tensorTitle(tensor)),
  );
  const menu = h(
    "select",
    { onchange, "data-key": "tensor", "aria-label": "Distribution of" },
    options,
  );
  const stored = run.snapshots[chosen.kind]?.[chosen.name];
  const changes = { view: "tensor", of: chosen.kind, name: chosen.name };
  const shape =
    chosen.shape && h("span.subtitle", {}, `${chosen.dtype} [${chosen.shape.join(", ")}]`);
  return stable(
    h(
      "div.toolbar",
      {},
      field("Distribution of", menu),
      shape,
      stored && link("a", changes, {}, "See its stored values"),
    ),
  );
}

function curveCard(page, tensor, wanted) {
  const { kind, name } = tensor;
  const stat = choose(statsOf(page.run, kind), wanted, "rms");
  return curvePanel(
    page,
    { kind, name, stat },
    { title: tensorTitle(tensor), subtitle: statName(stat) },
  );
}

export async function layerView(page) {
  const { state, run, finding } = page;
  const layer = state.layer ?? finding?.layer;
  if (layer == null)
    return [empty("Choose a layer", "Pick a module in the tree, or a row of the heatmap.")];
  const tensors = tensorsOf(run, layer, state.kind ?? finding?.view?.kind);
  const inner = run.kinds.filter((kind) =>
    run.tensors[kind]?.some(
      (tensor) => tensor.layer !== layer && isWithin(tensor.layer ?? "", layer),
    ),
  );
  if (!tensors.length && !inner.length) {
    return [
      ...title(page, layer),
      empty(
        "Nothing was recorded for this layer",
        "It never ran, a filter left it out, or it is not in this run.",
      ),
    ];
  }
  const stats = statsOf(run, tensors.some(({ kind }) => kind === "update") ? "update" : "");
  const stat = choose(stats, state.stat, finding?.layer === layer && finding.view?.stat, "rms");
  const { controls, ...choice } = heatmapChoice(page, inner);
  const spread = tensors.filter(({ kind }) => kind !== "custom");
  const chosen =
    spread.find(({ kind, name }) => kind === state.of && name === state.name) ?? spread[0];
  const drawn = tensors.filter((tensor, i) => i < MOST_CURVES || tensor === chosen);
  const [heatmap, distribution, ...curves] = await Promise.all([
    inner.length > 0 && orFailure(heatmapPanel(page, { ...choice, under: layer })),
    chosen && orFailure(distributionPanels(page, chosen)),
    ...drawn.map((tensor) => curveCard(page, tensor, inner.length ? choice.stat : stat)),
  ]);
  return [
    ...title(page, layer),
    divergencePanel(page),
    toolbar(page, heatmap ? controls : statSelect(stats, stat), axisSelect(page)),
    heatmap && h("div.inner", {}, heatmapCard(tensorLabels(run, choice.kind), heatmap)),
    h("div.grid", {}, curves.slice(0, FIRST_CURVES)),
    chosen && tensorPicker(page, spread, chosen),
    distribution,
    h("div.grid", {}, curves.slice(FIRST_CURVES)),
    drawn.length < tensors.length &&
      h(
        "p.note",
        {},
        `${plural(tensors.length - drawn.length, "more tensor")}: choose one above to add its curve.`,
      ),
  ];
}
