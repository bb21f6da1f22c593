// The interaction that every plot over steps shares: one cursor, marks for findings, zooming by
// pointer or keys, and the step axis.

import { h, percent } from "../dom.js";
import { count } from "../format.js";
import { go } from "../url-state.js";
import { roundTicks } from "./axes.js";
import { stepShare } from "./buckets.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const LEAST_DRAG_PX = 5;
const KEYS = "Arrow keys read values, plus and minus zoom, 0 resets.";
const frames = new WeakMap();
// Kept across redraws, so that the keyboard goes on from where it was.
const cursor = { step: null, row: null };

export const clamp = (value, lo, hi) => Math.min(Math.max(value, lo), hi);

export const resetZoom = () => go({ first: null, last: null });

export const stepTicks = (range, wanted) => roundTicks(range.first, range.last, wanted, 1);

/** Return the labelled step axis, with about `wanted` ticks. */
export function stepAxis(range, wanted) {
  const ticks = stepTicks(range, wanted).map((step) =>
    h("span", { style: { left: percent(stepShare(range, step)) } }, count(step)),
  );
  return h("div.step-axis", { "aria-hidden": "true" }, h("b", {}, "step"), ticks);
}

/** Move the cursor of every plot on the page to a step, or hide it if the step is null. */
function shareCursor(step) {
  for (const element of document.querySelectorAll(".frame")) frames.get(element)(step);
}

/** Return the vertical line for a finding's onset or a divergence, if it is in view. */
function markLine({ step, label, tone }, range, labelled) {
  if (step == null || step < range.first || step > range.last) return null;
  const share = stepShare(range, step - 0.5);
  const flag = labelled && h(share > 0.7 ? "span.before" : "span", {}, label);
  return h(`div.mark.${tone}`, { style: { left: percent(share) } }, flag);
}

/** Multiply the length of the steps in view by `factor`, centred on a step. */
function zoomAround(page, step, factor) {
  const { range, whole } = page;
  const length = Math.max(2, Math.round((range.last - range.first + 1) * factor));
  if (length > whole.last - whole.first) return resetZoom();
  const first = clamp(step - (length >> 1), whole.first, whole.last - length + 1);
  go({ first, last: first + length - 1 });
}

/**
 * Return the interactive area that lies over a plot. `read(step, row)` gives the tooltip's lines.
 * `onCursor(step)` is called when the shared cursor moves, and `onPick(row)` on a click or Enter.
 * With `flags`, the marks have labels.
 */
export function frame(page, { label, rows = 1, firstRow = 0, flags, read, onCursor, onPick }) {
  const { range } = page;
  const length = range.last - range.first + 1;
  const line = h("div.cursor", { hidden: true });
  const rowLine = h("div.row-cursor", { hidden: true, style: { height: percent(1 / rows) } });
  const selection = h("div.selection", { hidden: true });
  const marks = page.marks.map((mark) => markLine(mark, range, flags));
  const element = h(
    "div.frame",
    { tabindex: 0, role: "application", "aria-label": `${label}. ${KEYS}`, "data-key": label },
    marks,
    selection,
    rowLine,
    line,
  );
  let dragFrom = null;

  frames.set(element, (step) => {
    line.hidden = step == null;
    if (step != null) line.style.left = percent(stepShare(range, step));
    onCursor?.(step);
  });

  function locate({ clientX, clientY }) {
    const box = element.getBoundingClientRect();
    const step = range.first + Math.floor(((clientX - box.left) / box.width) * length);
    return { step, row: Math.floor(((clientY - box.top) / box.height) * rows) };
  }

  function moveTo({ step, row }) {
    cursor.step = clamp(step, range.first, range.last);
    row = clamp(row, 0, rows - 1);
    if (rows > 1) cursor.row = row;
    shareCursor(cursor.step);
    rowLine.hidden = rows === 1;
    rowLine.style.top = percent(row / rows);
    const box = element.getBoundingClientRect();
    const x = box.left + stepShare(range, cursor.step) * box.width;
    showTooltip(x, box.top + ((row + 0.5) / rows) * box.height, read(cursor.step, row));
  }

  function leave() {
    rowLine.hidden = true;
    shareCursor(null);
    hideTooltip();
  }

  const dragged = (event) => Math.abs(event.clientX - dragFrom.x) >= LEAST_DRAG_PX;
  const selected = () => [
    Math.min(dragFrom.step, cursor.step),
    Math.max(dragFrom.step, cursor.step),
  ];

  element.onpointerdown = (event) => {
    if (event.button !== 0) return;
    moveTo(locate(event));
    dragFrom = { x: event.clientX, step: cursor.step };
    element.setPointerCapture(event.pointerId);
  };
  element.onpointermove = (event) => {
    moveTo(locate(event));
    selection.hidden = !dragFrom || !dragged(event);
    if (selection.hidden) return;
    const [first, last] = selected();
    selection.style.left = percent((first - range.first) / length);
    selection.style.width = percent((last - first + 1) / length);
  };
  element.onpointerup = (event) => {
    if (!dragFrom) return;
    const [first, last] = selected();
    if (dragged(event)) go({ first, last });
    else onPick?.(clamp(locate(event).row, 0, rows - 1));
  };
  element.onlostpointercapture = () => {
    dragFrom = null;
    selection.hidden = true;
  };
  element.addEventListener("reread", () => moveTo(cursor));
  element.onpointerleave = leave;
  element.onblur = leave;
  element.ondblclick = resetZoom;
  element.onkeydown = (event) => {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const step = clamp(cursor.step ?? page.marks[0]?.step ?? range.first, range.first, range.last);
    const row = clamp(cursor.row ?? firstRow, 0, rows - 1);
    const jump = event.shiftKey ? 10 : 1;
    const stride = jump * Math.ceil(length / page.width);
    const action = {
      ArrowLeft: () => moveTo({ step: step - stride, row }),
      ArrowRight: () => moveTo({ step: step + stride, row }),
      ArrowUp: () => moveTo({ step, row: row - jump }),
      ArrowDown: () => moveTo({ step, row: row + jump }),
      Home: () => moveTo({ step: range.first, row }),
      End: () => moveTo({ step: range.last, row }),
      "+": () => zoomAround(page, step, 0.5),
      "=": () => zoomAround(page, step, 0.5),
      "-": () => zoomAround(page, step, 2),
      0: resetZoom,
      Enter: () => onPick?.(row),
      Escape: leave,
    }[event.key];
    if (!action) return;
    event.preventDefault();
    action();
  };
  return element;
}
