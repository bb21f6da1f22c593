// Builds and updates elements. Strings only ever become text nodes, never markup, so a name from a
// run cannot inject HTML.

/**
 * Create an element, as in `h("a.link", {href, onclick}, "text")`. Empty children and attributes
 * are left out.
 */
export function h(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  for (const [name, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (name === "style") Object.assign(element.style, value);
    else if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...children.flat(Infinity).filter(Boolean));
  return element;
}

export const percent = (share) => `${100 * share}%`;

/** Return the notice that takes the place of a view with nothing to show. */
export const empty = (title, ...advice) =>
  h("div.empty", {}, h("strong", {}, title), h("p", {}, advice));

export const failure = (error) => h("p.failure", { role: "alert" }, error.message);

/** Replace a panel that fails with its error message, so that the rest of the page still shows. */
export const orFailure = (panel) => panel.catch(failure);

const signatures = new WeakMap();

/**
 * Mark an element that `patch` should keep while its HTML is unchanged, so that open menus stay
 * open.
 */
export function stable(element) {
  signatures.set(element, element.outerHTML);
  return element;
}

const withKey = (parent, key) => parent.querySelector(`[data-key="${CSS.escape(key)}"]`);

const isHalfTyped = (control) => control.type === "text" && control.value !== control.defaultValue;

const isOpenMenu = (control) => CSS.supports("selector(:open)") && control.matches("select:open");

/**
 * Replace the children of `parent`, and give the focus back to the element with the same `data-
 * key`. If they show the `sameView` again, what is unfolded stays so, and a child in which the user
 * is typing or choosing is left alone.
 */
export function patch(parent, children, sameView) {
  const focused = parent.contains(document.activeElement) ? document.activeElement : null;
  const key = focused?.dataset.key;
  const inUse = sameView && key && (isHalfTyped(focused) || isOpenMenu(focused));
  const unfolded = sameView ? [...parent.querySelectorAll("details[open] > summary")] : [];
  const old = new Set(parent.children);
  const fresh = children.flat().filter(Boolean);
  const wanted = fresh.map((child) => {
    const kept = [...old].find(
      (other) =>
        (signatures.has(child) && signatures.get(child) === signatures.get(other)) ||
        (inUse && other.contains(focused) && withKey(child, key)),
    );
    old.delete(kept);
    return kept ?? child;
  });
  for (const child of old) {
    // Chromium submits a text box as it is removed.
    if (child.contains(focused) && isHalfTyped(focused)) focused.value = focused.defaultValue;
    child.remove();
  }
  wanted.forEach((child, i) => {
    if (parent.children[i] !== child) parent.insertBefore(child, parent.children[i] ?? null);
  });
  for (const { dataset } of unfolded) {
    withKey(parent, dataset.key)?.parentElement.setAttribute("open", "");
  }
  if (key && !parent.contains(document.activeElement)) {
    withKey(parent, key)?.focus({ preventScroll: true });
  }
}

// An element that redraws itself on each resize. It owns its ResizeObserver, since an observer of a
// detached element could otherwise be garbage collected.
class SizedBox extends HTMLElement {
  #cleanUp;
  #observer = new ResizeObserver(([{ contentRect: box }]) => {
    this.#cleanUp?.();
    this.#cleanUp = box.width >= 1 && box.height >= 1 ? this.draw(box.width, box.height) : null;
  });

  connectedCallback() {
    this.#observer.observe(this);
  }

  disconnectedCallback() {
    this.#observer.disconnect();
    this.#cleanUp?.();
  }
}
customElements.define("sized-box", SizedBox);

/**
 * Return a box that calls `draw(width, height)` when it is shown and on each resize. `draw` may
 * return a function that cleans up.
 */
export const sizedBox = (className, draw, ...children) =>
  Object.assign(h(`sized-box.${className}`, {}, children), { draw });
