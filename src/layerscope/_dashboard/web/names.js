// Fits long names into little room, without losing what tells them from each other.

import { h } from "./dom.js";

const SHORTEST_PART = 3;
// In fewer characters, a word's start reads better than both of its ends.
const BOTH_ENDS_FROM = 11;

/** Split a path into its parts, each with the dot or slash that follows it. */
const partsOf = (name) => name.split(/(?<=[./])/);

/** Whether a path ends as `kept` does, and has its other parts in the same order. */
const matches = (parts, kept) =>
  parts.at(-1) === kept.at(-1) &&
  parts.reduce((found, part) => found + (part === kept[found]), 0) === kept.length;

const joined = (parts) =>
  parts
    .map((part) => part ?? "…")
    .join("")
    .replace(/([./]?…)+/g, "…");

/**
 * Return a function that shortens one of `names` until `fits(text)`. It first drops the parts
 * without which the name is still unique, but never a number. Then it cuts the longest parts
 * short.
 */
export function shortener(names) {
  const all = names.map(partsOf);
  const twins = (kept) => all.filter((parts) => matches(parts, kept.filter(Boolean))).length;
  return (name, fits) => {
    if (fits(name)) return name;
    let parts = partsOf(name);
    const allowed = twins(parts);
    for (let i = 0; i < parts.length - 2 && !fits(joined(parts)); i++) {
      const fewer = parts.with(i, null);
      if (!/\d/.test(parts[i]) && twins(fewer) <= allowed) parts = fewer;
    }
    const cutTo = (most) => joined(parts.map((part) => part && cut(part, most)));
    let most = Math.max(...parts.map((part) => part?.length ?? 0));
    while (most > SHORTEST_PART && !fits(cutTo(most))) most--;
    return cutTo(most);
  };
}

function cut(text, most) {
  if (text.length <= most) return text;
  if (most < BOTH_ENDS_FROM) return `${text.slice(0, most - 1)}…${text.match(/\d+[./]?$/) ?? ""}`;
  const head = (most - 1) >> 1;
  return `${text.slice(0, head)}…${text.slice(head + 1 - most)}`;
}

/** Return a name's elements for a flex box, in which it gives way before its last characters. */
export const keepingEnd = (name, characters) => [
  h("span.start", {}, name.slice(0, -characters)),
  h("span.end", {}, name.slice(-characters)),
];

/** Return a text's nodes, with which a path in it wraps between its parts, not within one. */
export const wrapping = (text) => text.split(/(?<=[./])(?=\D)/).flatMap((part) => [part, h("wbr")]);
