// Building and updating the document. Strings only ever become text nodes.

/** @typedef {Node | string | number | false | null | undefined} Child */
/** @typedef {Record<string, string | number | false | undefined>} Attributes */

/**
 * @param {string} selector A tag and its classes, as in `span.chip.good`.
 * @param {Attributes} attributes
 * @param {(Child | Child[])[]} children
 */
export function element(selector, attributes, ...children) {
  const [tag, ...classes] = selector.split(".");
  const node = document.createElement(tag);
  node.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value !== undefined) setAttribute(node, name, String(value));
  }
  for (const child of children.flat()) {
    if (child || child === 0) node.append(child instanceof Node ? child : String(child));
  }
  return node;
}

/**
 * @param {string} selector
 * @param {(Child | Child[])[]} children
 */
export function box(selector, ...children) {
  return element(selector, {}, ...children);
}

/** @param {string} id */
export function byId(id) {
  return /** @type {HTMLElement} */ (document.getElementById(id));
}

/**
 * The content security policy admits styles through the object model only.
 * @param {HTMLElement} node
 * @param {string} name
 * @param {string} value
 */
function setAttribute(node, name, value) {
  if (name === "style") node.style.cssText = value;
  else node.setAttribute(name, value);
}

/**
 * Makes `parent` look as if it held `wanted`, in place, so that an update keeps the focus and the selection.
 * @param {HTMLElement} parent
 * @param {Node[]} wanted
 */
export function patch(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((node, at) => {
    const old = present[at];
    if (!old) parent.append(node);
    else if (old.nodeName !== node.nodeName) old.replaceWith(node);
    else if (old instanceof HTMLElement && node instanceof HTMLElement) update(old, node);
    else if (old.nodeValue !== node.nodeValue) old.nodeValue = node.nodeValue;
  });
  present.slice(wanted.length).forEach((node) => node.remove());
}

/**
 * @param {HTMLElement} old
 * @param {HTMLElement} wanted
 */
function update(old, wanted) {
  for (const name of old.getAttributeNames()) {
    if (!wanted.hasAttribute(name)) old.removeAttribute(name);
  }
  for (const { name, value } of wanted.attributes) {
    if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  }
  patch(old, [...wanted.childNodes]);
}
