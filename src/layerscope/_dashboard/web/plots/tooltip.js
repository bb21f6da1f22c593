// The tooltip: a box of values that follows the pointer or the keyboard's cursor.

import { h } from "../dom.js";

const MARGIN = 14;
const box = h("div.readout", { role: "status", hidden: true });
document.body.append(box);
// Where the pointer is, or null if keys have moved a plot's cursor since.
let pointer = null;
addEventListener("pointermove", ({ clientX, clientY }) => (pointer = { clientX, clientY }), true);
addEventListener("keydown", ({ target }) => {
  if (target.matches("[role=application]")) pointer = null;
});

/** Show a title and lines of text beside a point, on whichever side has room. */
export function showTooltip(x, y, [title, ...lines]) {
  box.replaceChildren(h("strong", {}, title), ...lines.map((line) => h("div", {}, line)));
  box.hidden = false;
  const place = (at, size, room) =>
    `${Math.max(0, at + MARGIN + size < room ? at + MARGIN : at - MARGIN - size)}px`;
  box.style.left = place(x, box.offsetWidth, document.documentElement.clientWidth);
  box.style.top = place(y, box.offsetHeight, innerHeight);
}

export function hideTooltip() {
  box.hidden = true;
}

/**
 * Hide the tooltip while the plots are replaced, and return a function that brings it back. That
 * sends a `pointermove` to the plot under the pointer, or else a `reread` to the one in focus.
 */
export function suspendTooltip() {
  const wasShown = !box.hidden;
  hideTooltip();
  return () => {
    if (!wasShown) return;
    if (!pointer) return document.activeElement.dispatchEvent(new Event("reread"));
    const under = document.elementFromPoint(pointer.clientX, pointer.clientY);
    under?.dispatchEvent(new PointerEvent("pointermove", pointer));
  };
}
