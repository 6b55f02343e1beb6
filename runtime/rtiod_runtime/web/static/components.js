// Virtual nodes and dialogs that several panels share.

import { getElement, h, render } from "./dom.js";

export const createButton = (content, onclick, props = {}) =>
  h("button", { type: "button", onclick, ...props }, content);

/** `icon` is a class of icons.css, optionally followed by further classes. */
export const createIconButton = (icon, label, onclick, props = {}) =>
  createButton("", onclick, { className: `icon ${icon}`, title: label, "aria-label": label, ...props });

/** `severity` is "muted", "warning" or "error". An empty `text` renders nothing. */
export const createNote = (text, severity = "muted") => text && h("p", { className: `note ${severity}` }, text);

/** `severity` is "success", "warning", "error" or "". */
export const createBadge = (text, severity = "") => h("span", { className: `badge ${severity}` }, text);

export const createRow = (...children) => h("div", { className: "row" }, children);

export const createHeading = (title, count) =>
  h("h2", {}, title, count > 0 && h("span", { className: "count" }, count));

/** Open a modal dialog, and resolve to whether the user confirmed. Cancel has the initial focus. */
export function requestConfirmation({ title, text, action }) {
  const dialog = getElement("confirmation");
  render(
    dialog,
    h(
      "form",
      { method: "dialog", className: "panel" },
      h("h2", { id: "confirmation-title" }, title),
      h("p", {}, text),
      createRow(
        h("button", { value: "", autofocus: true }, "Cancel"),
        h("button", { value: "confirmed", className: "primary" }, action),
      ),
    ),
  );
  dialog.returnValue = "";
  dialog.showModal();
  return new Promise((resolve) => (dialog.onclose = () => resolve(dialog.returnValue === "confirmed")));
}
