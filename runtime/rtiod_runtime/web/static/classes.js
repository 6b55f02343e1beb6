// The class tree, with search over the model and its catalogue.

import { createButton, createHeading, createIconButton, createNote, createRow } from "./components.js";
import { getElement, h, renderPanel } from "./dom.js";
import { formatCount, formatNames } from "./formatting.js";
import { confirmChange, focusJob, requestChange } from "./jobs.js";
import { matchPattern, searchNames } from "./names.js";
import { canWrite, state } from "./state.js";

const MAX_EXPANDED_CLASSES = 20;
const MAX_MATCHES = 30;
const MAX_PREVIEW_NAMES = 8;

let query = "";
let renamingName = null;
// While a mouse is over the list, rows keep the layout of this snapshot, so that none moves under the pointer.
let snapshot = null;
let renderedInputs = [];

export function renderClasses() {
  // Diffing a tree of 900 classes on every poll would be too slow.
  const inputs = [state.model, state.catalogue, canWrite(), query, renamingName, snapshot];
  if (!state.model || inputs.every((input, index) => input === renderedInputs[index])) return;
  renderedInputs = inputs;
  const currentClasses = new Map(state.model.classes.map((info) => [info.name, info]));
  const { classes, catalogue } = snapshot ?? takeSnapshot();
  const listedNames = new Set(classes.map(({ name }) => name));
  const addedNames = [...currentClasses.keys()].filter((name) => !listedNames.has(name));
  const createClassRow = (name) => createRowForName(name, currentClasses.get(name));
  const label = canWrite() && state.catalogue.length ? "Find a class, or add one" : "Find a class";
  renderPanel(
    "classes",
    true,
    createHeading("Classes", currentClasses.size),
    h("input", { type: "search", placeholder: label, "aria-label": label, autocapitalize: "none", oninput: setQuery }),
    h(
      "div",
      { className: "class-list" },
      h("div", { key: "tree", hidden: Boolean(query) }, [
        createTree(classes, 0, classes.length <= MAX_EXPANDED_CLASSES, createClassRow),
        addedNames.map(createClassRow),
      ]),
      query && h("div", { key: "matches" }, createMatches([...listedNames], catalogue, createClassRow)),
    ),
  );
}

const takeSnapshot = () => ({ classes: state.model.classes, catalogue: state.catalogue });

// `pointerleave` is unsuitable: it also fires when a modal dialog opens over a stationary pointer.
document.addEventListener("pointermove", ({ pointerType, target }) => {
  if (pointerType !== "mouse" || !state.model || getElement("confirmation").open) return;
  snapshot = target.closest?.(".class-list") ? (snapshot ?? takeSnapshot()) : null;
  renderClasses();
});

function setQuery({ target }) {
  query = target.value.trim();
  snapshot &&= takeSnapshot();
  renderClasses();
}

function createTree(classes, depth, isExpanded, createClassRow) {
  const groups = new Map();
  for (const info of classes) {
    if (!groups.has(info.parents[depth])) groups.set(info.parents[depth], []);
    groups.get(info.parents[depth]).push(info);
  }
  const leaves = groups.get(undefined) ?? [];
  groups.delete(undefined);
  const subtrees = [...groups].map(([name, members]) =>
    h(
      "details",
      // `open` is omitted, not false, so that only the user collapses a group.
      { key: name, ...((isExpanded || members.some((info) => info.taught)) && { open: true }) },
      h("summary", {}, name, h("span", { className: "count" }, members.length)),
      createTree(members, depth + 1, isExpanded, createClassRow),
    ),
  );
  return [leaves.map(({ name }) => createClassRow(name)), subtrees];
}

function createMatches(classNames, catalogue, createClassRow) {
  const names = [...new Set([...classNames, ...(canWrite() ? catalogue : [])])];
  const isPattern = query.includes("*");
  const matches = isPattern ? matchPattern(names, query) : searchNames(names, query);
  if (!matches.length) return createNote(`No such class.${canWrite() ? " Teach it from a box or an image." : ""}`);
  const unusedNames = isPattern && canWrite() ? matchPattern(catalogue, query) : [];
  const addAll = () => confirmAddition(unusedNames);
  return [
    unusedNames.length > 1 && createRow(createButton(`Add all ${unusedNames.length}…`, addAll)),
    matches.slice(0, MAX_MATCHES).map(createClassRow),
    matches.length > MAX_MATCHES && createNote(`${matches.length - MAX_MATCHES} more match. Type more of the name.`),
  ];
}

function confirmAddition(names) {
  const title = `Add ${formatCount(names.length, "class", "classes")}?`;
  confirmChange({ title, text: `${formatNames(names, MAX_PREVIEW_NAMES)}.`, action: "Add" }, "classes/add", { names });
}

function confirmRemoval(name) {
  const text = `It will no longer be detected${state.fleet ? ", on any vehicle" : ""}. You can undo this.`;
  confirmChange({ title: `Remove “${name}”?`, text, action: "Remove" }, "classes/remove", { names: [name] });
}

/** `info` is undefined for a catalogue entry, and for a class that was removed after the snapshot. */
function createRowForName(name, info) {
  if (name === renamingName) return createRenameForm(name);
  const isAvailable = !info && state.catalogue.includes(name);
  const className = info ? (info.taught ? "success" : "") : isAvailable ? "muted" : "muted removed";
  const addClass = () => requestChange("classes/add", { names: [name] });
  return h(
    "div",
    { key: name, className: "row class-row", tabIndex: -1 },
    h("span", { key: "name", className }, name),
    canWrite() && isAvailable && createButton("Add", addClass, { className: "flat", "aria-label": `Add ${name}` }),
    canWrite() &&
      info && [
        createIconButton("edit", `Rename ${name}`, () => setRenamingName(name)),
        createIconButton("delete", `Remove ${name}`, () => confirmRemoval(name)),
      ],
  );
}

function setRenamingName(name) {
  renamingName = name;
  renderClasses();
  const field = getElement("classes").querySelector(name ? ".class-list > :not([hidden]) form input" : "input");
  field.focus();
  if (name) field.select();
}

function createRenameForm(oldName) {
  const onsubmit = (event) => {
    event.preventDefault();
    const newName = event.target.elements.name.value;
    setRenamingName(null);
    if (newName !== oldName) requestChange("classes/rename", { old: oldName, new: newName }).then(focusJob);
  };
  const onkeydown = ({ key }) => {
    if (key === "Escape") setRenamingName(null);
  };
  const field = { name: "name", value: oldName, required: true, maxLength: 200 };
  return h(
    "form",
    { key: oldName, className: "row class-row", onsubmit, onkeydown },
    h("input", { ...field, "aria-label": `New name for ${oldName}` }),
    h("button", {}, "Rename"),
    createIconButton("close", "Cancel", () => setRenamingName(null)),
  );
}
