// The fleet panel: vehicles, conflicts, and shared changes with their retraction.

import { createBadge, createButton, createHeading, createNote, createRow } from "./components.js";
import { h, renderPanel } from "./dom.js";
import { formatDateTime, formatDuration, formatMessage, formatNames } from "./formatting.js";
import { confirmChange, isSubmitted } from "./jobs.js";
import { canWrite, state } from "./state.js";

const MAX_LISTED_CLASSES = 3;
const KIND_LABELS = {
  examples: "Teach",
  negatives: "False alarms",
  correction: "Correct",
  add: "Add",
  rename: "Rename",
  remove: "Remove",
  retract: "Retraction",
};

export function renderFleet() {
  const { fleet } = state;
  const { changes, conflicts, total } = state.changes ?? { changes: [], conflicts: [] };
  const connectionBadge = fleet && !fleet.connected && createBadge("broker unreachable", "error");
  renderPanel(
    "fleet",
    fleet || conflicts.length,
    createRow(createHeading(fleet ? "Fleet" : "Conflicts", fleet?.vehicles.length), connectionBadge),
    createNote(formatMessage(fleet?.error), "error"),
    fleet && h("ul", { className: "items scrollable", "aria-label": "Vehicles" }, fleet.vehicles.map(createVehicle)),
    conflicts.map(createConflict),
    fleet &&
      changes.length > 0 &&
      h(
        "details",
        {},
        h("summary", {}, "Shared changes", h("span", { className: "count" }, total)),
        h("ul", { className: "items scrollable" }, changes.map(createChange)),
      ),
  );
}

const findChange = (changeId) => state.changes?.changes.find(({ id }) => id === changeId);

function describeChange({ kind, classes, source }) {
  // `classes` holds current names, so only the source tells two renames of one class apart.
  if (kind === "rename" && source) return source.replace(/^rename/, KIND_LABELS.rename);
  return `${KIND_LABELS[kind]} ${formatNames(classes, MAX_LISTED_CLASSES)}`.trim();
}

function createVehicle(vehicle) {
  const { vehicle_id: id, last_seen: lastSeen, online, up_to_date, held_back, refused, unpublished, sources } = vehicle;
  const createRejectionNote = (verb, { change_id: changeId, reason }) => {
    const change = findChange(changeId);
    const subject = change ? `“${describeChange(change)}”` : `change ${changeId.slice(0, 8)}`;
    return h("div", { className: "row" }, [
      h("span", { className: "note warning" }, `${verb} ${subject}: ${formatMessage(reason)}`),
      verb === "Holds back" && change?.active !== false && createRetractButton(changeId, subject),
    ]);
  };
  const sourceHealth = Object.entries(sources).map(([name, health]) => `${name}: ${health}`);
  const hasSourceFault = Object.values(sources).some((health) => !["up", "ok", "ended"].includes(health));
  const age = formatDuration((Date.now() - Date.parse(lastSeen)) / 1000);
  return h(
    "li",
    { key: id },
    createRow(
      h("b", {}, id, id === state.health.vehicle_id && h("span", { className: "count" }, "this vehicle")),
      !online && createBadge("offline", "error"),
      up_to_date ? createBadge("up to date", "success") : createBadge("behind", "warning"),
    ),
    createNote(`Last seen ${age} ago`),
    online && createNote(sourceHealth.join(" · "), hasSourceFault ? "warning" : "muted"),
    held_back.map((entry) => createRejectionNote("Holds back", entry)),
    refused.map((entry) => createRejectionNote("Refused", entry)),
    unpublished.map((entry) => createRejectionNote("Cannot publish", entry)),
  );
}

const createConflict = ({ message, change_ids: changeIds }) =>
  h(
    "div",
    { key: changeIds.join(), className: "conflict" },
    createNote(`Conflict: ${formatMessage(message)}`, "warning"),
    h("ul", { className: "items" }, changeIds.map(findChange).filter(Boolean).map(createChange)),
  );

function createChange(change) {
  const { id, vehicle, created, active } = change;
  const description = describeChange(change);
  return h(
    "li",
    { key: id, tabIndex: -1 },
    createRow(
      h("span", { className: active ? "" : "muted removed" }, description),
      active && createRetractButton(id, `“${description}”${vehicle ? ` from ${vehicle}` : ""}`),
    ),
    createNote([vehicle, created && formatDateTime(Date.parse(created) / 1000)].filter(Boolean).join(" · ")),
  );
}

function createRetractButton(changeId, subject) {
  const path = `changes/${encodeURIComponent(changeId)}/retract`;
  const text = `It stops applying${state.fleet ? " on every vehicle" : ""}. All other changes remain.`;
  const confirmRetraction = () => confirmChange({ title: `Retract ${subject}?`, text, action: "Retract" }, path);
  const props = { className: "flat", disabled: isSubmitted(path), "aria-label": `Retract ${subject}` };
  return canWrite() && createButton("Retract", confirmRetraction, props);
}
