// The Overview tab: the leading finding, then the loss above the heatmap.

import { empty, h, orFailure } from "../dom.js";
import { kindName } from "../format.js";
import { curvePanel } from "../plots/curves.js";
import { SCALES } from "../plots/heatmap-colours.js";
import { heatmapCard, heatmapPanel, tensorLabels } from "../plots/heatmap.js";
import { choose } from "../url-state.js";
import { field, named, select, textBox } from "../widgets/controls.js";
import { divergencePanel, findingsPanel } from "../widgets/findings.js";
import { statSelect, statsOf, toolbar } from "../widgets/toolbar.js";
import { missingNote } from "./about.js";

/**
 * Return the heatmap's kind, statistic and scale, and the controls for them. The user's choice
 * comes first, and then whatever shows the finding best.
 */
export function heatmapChoice({ state, run, finding }, kinds = run.kinds) {
  const kind = choose(kinds, state.kind, finding?.view?.kind, "grad", "activation");
  const stats = statsOf(run, kind);
  const stat = choose(stats, state.stat, finding?.view?.stat, "rms");
  const scale = choose(
    SCALES.map(([value]) => value),
    state.scale,
  );
  const controls = [
    select("Show", "kind", named(kinds, kindName), kind),
    statSelect(stats, stat),
    select("Colours", "scale", SCALES, scale),
  ];
  return { kind, stat, scale, controls };
}

export function lossPanel(page) {
  if (page.run.loss_name)
    return curvePanel(page, { name: "loss" }, { title: "Loss", wide: true });
  return h(
    "p.note",
    {},
    "No loss was logged. Call ",
    h("code", {}, "rec.log(loss=loss)"),
    " to see it here.",
  );
}

export async function overviewView(page) {
  const { state, run } = page;
  if (run.last_step == null) {
    return [
      empty(
        "No step has been recorded",
        run.status === "running" && "This page fills in as training goes on.",
      ),
    ];
  }
  const { controls, ...choice } = heatmapChoice(page);
  const filter = textBox("Filter rows", "rows", state.rows, {
    class: "filter",
    placeholder: "filter",
  });
  const panels = await Promise.all([
    lossPanel(page),
    choice.kind
      ? orFailure(heatmapPanel(page, { ...choice, filter: state.rows }))
      : empty("No statistics were recorded", "The About tab lists what could not be observed."),
  ]);
  return [
    findingsPanel(page),
    divergencePanel(page),
    missingNote(run),
    toolbar(page, choice.kind && [controls, field("Rows", filter)]),
    heatmapCard(tensorLabels(run, choice.kind), panels),
  ];
}
