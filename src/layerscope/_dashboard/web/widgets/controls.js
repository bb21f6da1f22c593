// Form controls and links. Each writes the user's choice to a key of the URL's hash.

import { h } from "../dom.js";
import { shortener } from "../names.js";
import { go, hashWith } from "../url-state.js";

// About how wide a character is, and how much of the window a closed menu cannot use.
const [CHARACTER_PX, MARGIN_PX] = [7.2, 120];

export const field = (label, control) => h("label.field", {}, h("span", {}, label), control);

/**
 * Return a labelled menu for a key. `options` are `[value, text]` pairs, and a null value removes
 * the key. `also` has more changes to make with each choice. The chosen text is shortened to about
 * `room` pixels.
 */
export function select(label, key, options, current, also = {}, room = 520) {
  const onchange = ({ target }) => go({ ...also, [key]: options[target.selectedIndex][0] });
  const fits = (text) => text.length * CHARACTER_PX <= Math.min(room, innerWidth - MARGIN_PX);
  const items = options.map(([value, text]) => {
    const selected = value === (current ?? null);
    const shown = selected ? shortener(options.map((option) => option[1]))(text, fits) : text;
    return h("option", { value: value ?? "", selected, title: shown !== text && text }, shown);
  });
  return field(label, h("select", { "data-key": key, "aria-label": label, onchange }, items));
}

/** Return a text input for a key. Empty text removes the key. */
export function textBox(label, key, current, attributes = {}) {
  const onchange = ({ target }) => {
    target.defaultValue = target.value; // It is no longer half typed.
    go({ [key]: target.value.trim() || null });
  };
  const own = { "data-key": key, "aria-label": label, value: current, spellcheck: "false" };
  return h("input", { ...own, ...attributes, onchange });
}

/** Return a link that applies `changes` to the state as it is at the time of the click. */
export function link(selector, changes, attributes, ...children) {
  const refresh = ({ currentTarget }) => currentTarget.setAttribute("href", hashWith(changes));
  const own = { href: hashWith(changes), onpointerdown: refresh, onclick: refresh };
  return h(selector, { ...own, ...attributes }, ...children);
}

/** Return the options for `select`, with `name(value)` as each one's text. */
export const named = (values, name = String) => values.map((value) => [value, name(value)]);
