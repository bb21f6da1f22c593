// The picture of a slice of a stored tensor, in colours centred on zero.

import { h, percent } from "../dom.js";
import { number } from "../format.js";
import { wrapping } from "../names.js";
import { decodeFloats } from "../source.js";
import { extent } from "./axes.js";
import { BAD, INFINITE, ZERO, cellCanvas, colourLegend, evenEdges, level } from "./cell-canvas.js";
import { clamp } from "./interaction.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const LARGEST_CELL_PX = 44;
const MOVES = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] };

// Kept across redraws, so that the keyboard goes on from where it was.
let [row, column] = [0, 0];

/** Return the index, in the whole tensor, of the element or the block that a cell stands for. */
function indexOfCell({ places, row_stride, column_stride }) {
  const cells = [
    [row, row_stride],
    [column, column_stride],
  ];
  // The last free axis runs across the picture, and the one before it down.
  const parts = places.toReversed().map((place) => {
    if (!Array.isArray(place)) return place;
    const [[start, stop, step], [cell, stride]] = [place, cells.pop()];
    const first = start + cell * stride * step;
    const end = Math.min(first + stride * step, stop);
    return end - first <= step ? first : `${first}:${end}${step > 1 ? `:${step}` : ""}`;
  });
  return `at [${parts.reverse().join(", ")}]`;
}

/**
 * Return the area over the picture that shows a cell's value under the pointer or the arrow keys.
 */
function probe(answer, values) {
  const { rows, columns } = answer;
  const marker = h("div.cell-cursor", {
    hidden: true,
    style: { width: percent(1 / columns), height: percent(1 / rows) },
  });
  const label = "Tensor values. Arrow keys read them.";
  const area = h(
    "div.probe",
    { tabindex: 0, role: "application", "aria-label": label, "data-key": "probe" },
    marker,
  );
  function moveTo(toRow, toColumn) {
    [row, column] = [clamp(toRow, 0, rows - 1), clamp(toColumn, 0, columns - 1)];
    marker.hidden = false;
    Object.assign(marker.style, { top: percent(row / rows), left: percent(column / columns) });
    const { right, bottom } = marker.getBoundingClientRect();
    showTooltip(right, bottom, [number(values[row * columns + column], 7), indexOfCell(answer)]);
  }
  area.onpointermove = ({ clientX, clientY }) => {
    const { top, left, width, height } = area.getBoundingClientRect();
    moveTo(
      Math.floor(((clientY - top) / height) * rows),
      Math.floor(((clientX - left) / width) * columns),
    );
  };
  area.onkeydown = (event) => {
    const move = MOVES[event.key];
    if (!move || event.altKey) return;
    event.preventDefault();
    const jump = event.shiftKey ? 10 : 1;
    moveTo(row + move[0] * jump, column + move[1] * jump);
  };
  area.addEventListener("reread", () => moveTo(row, column));
  area.onpointerleave = area.onblur = () => {
    marker.hidden = true;
    hideTooltip();
  };
  return area;
}

export function tensorPicture(answer, title) {
  const { rows, columns, row_stride, column_stride } = answer;
  const values = decodeFloats(answer.values);
  if (!values.length) return h("p.note", {}, "This slice has no elements.");
  const { lo, hi } = extent([values]);
  const limit = Math.max(-lo, hi, 0) || 1;
  const position = (value) => 0.5 + value / limit / 2;
  const scale = {
    ramp: "diverging",
    position,
    ticks: [-limit, 0, limit],
    label: (tick) => number(tick, 3),
  };
  const codes = Uint16Array.from(values, (value) => {
    if (!Number.isFinite(value)) return Number.isNaN(value) ? BAD : INFINITE;
    return value === 0 ? ZERO : level(position(value));
  });
  const grid = {
    rows,
    columns: evenEdges(columns),
    codes,
    weights: values.map(Math.abs),
    ramp: scale.ramp,
  };
  // Cells are square, unless that would leave a thin tensor too thin to see.
  const cell = `min(${LARGEST_CELL_PX}px, 100cqw / ${columns}, (100vh - 250px) / ${rows})`;
  const style = {
    width: `max(40px, ${columns} * ${cell})`,
    height: `max(40px, ${rows} * ${cell})`,
  };
  const reduced = row_stride * column_stride > 1;
  const facts = [
    `${answer.dtype} [${answer.shape.join(", ")}]`,
    answer.min != null && `from ${number(answer.min)} to ${number(answer.max)}`,
    reduced && `each cell is the largest in magnitude of ${row_stride} × ${column_stride}`,
  ];
  return h(
    "section.card.tensor",
    {},
    h(
      "div.caption",
      {},
      h("h3", {}, wrapping(title)),
      h("span.subtitle", {}, facts.filter(Boolean).join(" · ")),
      colourLegend(scale, ["zero", "nan", "infinity"]),
    ),
    h("div.picture", { style }, cellCanvas(grid), probe(answer, values)),
  );
}
