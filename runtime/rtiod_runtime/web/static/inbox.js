// The items of the model directory's inbox, and their outcomes.

import { createBadge, createHeading, createNote, createRow } from "./components.js";
import { h, renderPanel } from "./dom.js";
import { formatMessage } from "./formatting.js";
import { state } from "./state.js";

const OUTCOME_LABELS = { "kept aside": "rejected" };
const SEVERITIES = { learned: "success", "kept aside": "warning", unfinished: "warning", refused: "error" };

export function renderInbox() {
  if (!state.updates) return;
  const { inbox: items, inbox_problem: problem, inbox_path: path, inbox_watched: isWatched } = state.updates;
  const hint = isWatched ? `Empty. Label files, zips and packs in ${path} are learned.` : "Empty, and not watched.";
  renderPanel(
    "inbox",
    true,
    createHeading("Inbox", items.length),
    createNote(problem, "error"),
    items.length ? h("ul", { className: "items scrollable" }, items.map(createItem)) : !problem && createNote(hint),
  );
}

const createItem = ({ name, outcome, message, warnings }) =>
  h(
    "li",
    { key: name },
    createRow(h("span", {}, name), createBadge(OUTCOME_LABELS[outcome] ?? outcome, SEVERITIES[outcome])),
    createNote(formatMessage(message), outcome in SEVERITIES ? "warning" : "muted"),
    warnings.map((warning) => createNote(formatMessage(warning), "warning")),
  );
