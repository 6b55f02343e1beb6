// The job list: progress, acceptance results, cancellation and undo.

import { deleteResource } from "./api.js";
import { createBadge, createButton, createHeading, createIconButton, createNote, createRow } from "./components.js";
import { getElement, h, render } from "./dom.js";
import { formatDuration, formatMessage } from "./formatting.js";
import { focusJob, isSubmitted, requestChange } from "./jobs.js";
import { canWrite, getJobs, isPending, reportErrors, requestPoll, state } from "./state.js";

const MAX_REPORT_ROWS = 4;
const SEVERITIES = { done: "success", rejected: "warning", interrupted: "warning", refused: "error", failed: "error" };

// On a narrow screen the panel is an overlay, which stays closed until a later job appears or a job changes state.
let dismissedStamp = null;
const getJobsStamp = () => JSON.stringify(getJobs().map((job) => [job.id, job.state]));

export function renderActivity() {
  const jobs = state.connected ? [...getJobs()].reverse() : [];
  const runningUpdate = state.connected && state.updates?.running;
  if (runningUpdate && !jobs.some((job) => job.state === "running")) {
    jobs.unshift({ id: null, title: `Learn ${runningUpdate.source}`, state: "running" });
  }
  if (state.connected) dismissedStamp ??= getJobsStamp();
  const panel = getElement("activity");
  const previousCardId = panel.querySelector("li")?.id;
  panel.classList.toggle("open", jobs.some(isPending) || (jobs.length > 0 && dismissedStamp !== getJobsStamp()));
  render(
    panel,
    createRow(createHeading("Changes"), !jobs.some(isPending) && createIconButton("close", "Close", dismissPanel)),
    h("ul", { className: "items" }, jobs.map(createJobCard)),
    !jobs.length && createNote(canWrite() ? "Click an object, or drag around it, to teach it." : "No changes yet."),
  );
  if (previousCardId !== panel.querySelector("li")?.id) panel.querySelector("ul").scrollTop = 0;
  const latest = jobs.find((job) => !isPending(job));
  const announcement = latest && `${latest.title}: ${describeOutcome(latest)}. ${formatMessage(latest.message)}`;
  render(getElement("announcement"), announcement);
}

function dismissPanel() {
  dismissedStamp = getJobsStamp();
  renderActivity();
}

function describeOutcome({ state: jobState, version, previous, report, undone }) {
  if (jobState !== "done") return jobState;
  if (undone) return "undone";
  return version === previous ? "no change" : report?.step ? "accepted" : "done";
}

function createJobCard(job) {
  const { id, title, message, report, undone } = job;
  return h(
    "li",
    { key: id ?? "external", id: `job-${id}`, className: "job", tabIndex: -1 },
    createRow(h("b", {}, title), createBadge(describeOutcome(job), undone ? "" : SEVERITIES[job.state])),
    job.state === "running" && createProgress(title),
    createNote(formatMessage(message), "warning"),
    !undone && report?.warnings.map((warning) => createNote(formatMessage(warning), "warning")),
    createActions(job),
    !undone && report && [createResultTables(report.rows), createUncheckedList(report.unchecked)],
  );
}

function createProgress(title) {
  const update = state.updates.running;
  const estimate = update?.remaining_seconds && `about ${formatDuration(update.remaining_seconds)} left`;
  const text = update ? [update.stage, estimate || formatDuration(update.elapsed_seconds)].join(" · ") : "starting";
  const props = update?.progress ? { key: "determinate", value: update.progress } : { key: "indeterminate" };
  return [h("progress", { ...props, "aria-label": title }), createNote(text)];
}

/** Create one table for each evaluation set of the acceptance test. */
function createResultTables(rows) {
  const visibleRows = rows.slice(0, MAX_REPORT_ROWS);
  const createTableRow = (tag, cells) => h("tr", {}, ...cells.map((cell) => h(tag, {}, cell)));
  const tables = [...new Set(visibleRows.map((row) => row.checked_on))].map((setName) =>
    h(
      "table",
      {},
      createTableRow("th", [`On ${setName}`, "found", "missed", "false"]),
      visibleRows
        .filter((row) => row.checked_on === setName)
        .map((row) => createTableRow("td", [row.name, row.found, row.missed, row.false])),
    ),
  );
  return [tables, rows.length > MAX_REPORT_ROWS && createNote("The report lists more classes.")];
}

const createUncheckedList = (messages) =>
  messages.length > 0 &&
  h(
    "details",
    { className: "note muted" },
    h("summary", {}, "What could not be checked"),
    messages.map((message) => createNote(formatMessage(message))),
  );

const canUndo = (job) => canWrite() && job.can_undo && !isSubmitted(`jobs/${job.id}/undo`);
const undoJob = (job) => requestChange(`jobs/${job.id}/undo`).then(focusJob);

function createActions(job) {
  const storedVersion = state.versions.find(({ version }) => version === job.report?.version);
  const canForce = job.state === "rejected" && storedVersion?.rejected;
  const cancelJob = () =>
    reportErrors("The change was not cancelled", () => deleteResource(`jobs/${job.id}`)).then(requestPoll);
  const forceVersion = () => requestChange("rollback", { to: job.report.version }).then(focusJob);
  const actions = [
    canWrite() && isPending(job) && job.id && createButton("Cancel", cancelJob, { key: "cancel" }),
    canUndo(job) && createButton("Undo", () => undoJob(job), { key: "undo", "aria-label": `Undo ${job.title}` }),
    // The rejected version lacks every later change, so it is offered only while its parent is current.
    canWrite() && canForce && job.previous === state.health.model_version && createButton("Use anyway", forceVersion),
    storedVersion?.has_report && h("a", { href: `versions/${job.report.version}/report`, target: "_blank" }, "Report"),
  ];
  return actions.some(Boolean) && createRow(actions);
}

// Ctrl+Z focuses the most recent Undo button. Enter then confirms, so a stray shortcut changes nothing.
document.addEventListener("keydown", (event) => {
  if (event.key !== "z" || !(event.ctrlKey || event.metaKey) || event.target.closest("form")) return;
  if (event.target.matches("input") && event.target.value) return;
  event.preventDefault();
  dismissedStamp = "";
  renderActivity();
  getElement("activity").querySelector("[aria-label^='Undo']")?.focus();
});
