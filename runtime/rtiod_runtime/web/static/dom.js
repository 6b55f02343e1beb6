// A minimal virtual DOM. Unchanged elements keep their focus, text selection and open state. User-supplied strings
// enter the document only as text nodes and attribute values.

const SVG_NAMESPACE = "http://www.w3.org/2000/svg";
const SVG_TAGS = new Set(["svg", "circle", "path", "text"]);

const renderedNodes = new WeakMap(); // { key, props } by DOM node

export const getElement = (id) => document.getElementById(id);

/**
 * Create a virtual node (hyperscript). `props` holds DOM properties, CSS properties under `style`, `aria-` and SVG
 * attributes, and a `key` that identifies a list item across renders.
 */
export const h = (tag, props = {}, ...children) => ({ tag, props, children });

/** Patch `parent` to contain `children`, which may be nested arrays. `false`, `null` and "" are skipped. */
export function render(parent, ...children) {
  const focused = document.activeElement;
  const focusFallbacks = parent.contains(focused) ? listFocusableAncestors(focused) : [];
  patchChildren(parent, children);
  // Moving, disabling or removing an element blurs it.
  const target = focusFallbacks.find((element) => element.isConnected && !element.disabled);
  if (target && target !== document.activeElement) target.focus({ preventScroll: true });
}

/** Return `element` and its ancestors that have a `tabindex`, innermost first. */
function listFocusableAncestors(element) {
  return element ? [element, ...listFocusableAncestors(element.parentElement?.closest("[tabindex]"))] : [];
}

function patchChildren(parent, children) {
  const virtualNodes = new Map();
  const kindCounts = new Map();
  for (const child of children.flat(Infinity).filter((child) => child || child === 0)) {
    const kind = `${child.tag} ${child.props?.key ?? child.props?.className}`;
    kindCounts.set(kind, (kindCounts.get(kind) ?? 0) + 1);
    virtualNodes.set(`${kind} ${kindCounts.get(kind)}`, child);
  }
  const reusedNodes = new Map();
  for (const node of [...parent.childNodes]) {
    const key = renderedNodes.get(node)?.key;
    if (virtualNodes.has(key)) reusedNodes.set(key, node);
    else node.remove();
  }
  [...virtualNodes].forEach(([key, child], index) => {
    const node = reusedNodes.get(key) ?? createNode(child.tag);
    if (child.tag) patchElement(node, child, renderedNodes.get(node)?.props ?? {});
    else if (node.data !== String(child)) node.data = child;
    renderedNodes.set(node, { key, props: child.props });
    if (parent.childNodes[index] !== node) parent.insertBefore(node, parent.childNodes[index] ?? null);
  });
}

function createNode(tag) {
  if (!tag) return document.createTextNode("");
  return SVG_TAGS.has(tag) ? document.createElementNS(SVG_NAMESPACE, tag) : document.createElement(tag);
}

function patchElement(element, { tag, props, children }, previousProps) {
  for (const [name, value] of Object.entries(props)) {
    if (name === "key" || (name in previousProps && value === previousProps[name])) continue;
    if (name === "style") for (const declaration of Object.entries(value)) element.style.setProperty(...declaration);
    else if (name.startsWith("aria-") || (SVG_TAGS.has(tag) && !name.startsWith("on"))) {
      element.setAttribute(name, value);
    } else element[name] = value;
  }
  patchChildren(element, children);
}

export function renderPanel(id, isVisible, ...children) {
  getElement(id).hidden = !isVisible;
  render(getElement(id), isVisible ? children : []);
}
