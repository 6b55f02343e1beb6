// Event review: filters, a position plot, and one card for each event. Every review teaches the model.

import { getJson } from "./api.js";
import { createBadge, createButton, createHeading, createNote, createRow } from "./components.js";
import { getElement, h, renderPanel } from "./dom.js";
import { openEditor } from "./editor.js";
import { formatCount, formatDateTime, formatScore } from "./formatting.js";
import { requestChange } from "./jobs.js";
import { createPositionPlot } from "./position-plot.js";
import { canWrite, getJobs, isPending, reportErrors, state } from "./state.js";

const PAGE_SIZE = 12;
const MIN_RELOAD_INTERVAL_MS = 2000;
const ALL_CLASSES = "*"; // other option values are "=" followed by the class name, which is empty if unnamed
const REVIEW_SEVERITIES = { confirmed: "success", renamed: "success", wrong: "error" };

let filters = { className: ALL_CLASSES, since: "", until: "" };
let offset = 0;
let listing = null; // the response of GET /events
let selectedId = null;
let lastLoad = { stamp: null, time: -Infinity };
let latestRequest = null;

const getStamp = () => `${state.updates?.events_stamp} ${state.health?.model_id}`;

export function renderEvents() {
  // New events would move the cards, so they wait while the user works in the panel.
  const isInUse = listing?.events.length && getElement("events").matches(":hover, :focus-within");
  const isDue = !isInUse && performance.now() > lastLoad.time + MIN_RELOAD_INTERVAL_MS;
  if (state.connected && getStamp() !== lastLoad.stamp && isDue) loadEvents();
  const hasEvents = Boolean(listing?.classes.length);
  renderPanel(
    "events",
    listing && (hasEvents || state.health.sources.length > 0),
    createHeading("Events", listing?.total),
    hasEvents ? createListing(listing) : createNote("Each tracked object appears here once it has passed."),
  );
}

function loadEvents() {
  lastLoad = { stamp: getStamp(), time: performance.now() };
  const query = new URLSearchParams({ limit: PAGE_SIZE, offset });
  if (filters.className !== ALL_CLASSES) query.set("class", filters.className.slice(1));
  for (const name of ["since", "until"]) if (filters[name]) query.set(name, new Date(filters[name]) / 1000);
  const request = (latestRequest = getJson(`events?${query}`));
  return reportErrors("The events could not be loaded", async () => {
    const response = await request;
    if (request === latestRequest) listing = response;
    renderEvents();
  });
}

function setOffset(newOffset) {
  offset = newOffset;
  return loadEvents();
}

async function selectEvent({ id, index }) {
  selectedId = id;
  await setOffset(index - (index % PAGE_SIZE));
  getElement(`event-${id}`)?.focus();
}

function createListing({ events, total, classes, positions }) {
  const createPageButton = (label, target, disabled) => createButton(label, () => setOffset(target), { disabled });
  return [
    createFilters(classes),
    positions.length > 0 && createPositionPlot(positions, selectedId, selectEvent),
    events.length ? h("ul", { className: "cards" }, events.map(createEventCard)) : createNote("No event matches."),
    total > PAGE_SIZE &&
      createRow(
        h("span", { className: "muted" }, `${offset + 1}–${offset + events.length} of ${formatCount(total, "event")}`),
        createPageButton("Newer", Math.max(0, offset - PAGE_SIZE), offset === 0),
        createPageButton("Older", offset + PAGE_SIZE, offset + PAGE_SIZE >= total),
      ),
  ];
}

function createFilters(classes) {
  const onchange = ({ target }) => {
    filters = { ...filters, [target.name]: target.value };
    setOffset(0);
  };
  const createOption = ({ name, count }) =>
    h("option", { key: `=${name}`, value: `=${name}` }, `${name || "unnamed"} (${count})`);
  const createTimeField = (name, label) =>
    h("label", { key: name }, label, h("input", { type: "datetime-local", step: 1, name, onchange }));
  const options = [h("option", { value: ALL_CLASSES }, "All classes"), classes.map(createOption)];
  return h(
    "div",
    { className: "filters" },
    h("label", {}, "Class", h("select", { name: "className", "aria-label": "Event class", onchange }, options)),
    createTimeField("since", "From"),
    createTimeField("until", "To"),
  );
}

function createEventCard(event) {
  const { id, class: className, score, time, latitude, longitude, crop } = event;
  // The job list is more recent than the listing.
  const job = getJobs().findLast(({ event_reviews: reviews }) => id in reviews);
  const isApplied = job?.state === "done" && !job.undone;
  const review = isApplied ? job.event_reviews[id] : job?.undone ? null : event.review;
  const isTeaching = Boolean(job) && isPending(job);
  const reviewText = review?.verdict === "renamed" ? `renamed to ${review.name}` : review?.verdict;
  return h(
    "li",
    { key: id, id: `event-${id}`, className: id === selectedId ? "card selected" : "card", tabIndex: -1 },
    h(
      "div",
      { className: "event-summary" },
      crop ? h("img", { src: crop, alt: `Crop of ${className || "an unnamed object"}` }) : h("span", {}),
      h(
        "div",
        {},
        h("b", {}, className || "unnamed"),
        className && h("span", { className: "muted" }, ` ${formatScore(score)}`),
        createNote(formatDateTime(time)),
        latitude !== null && createNote(`${latitude.toFixed(5)}, ${longitude.toFixed(5)}`),
        isTeaching ? createBadge("teaching") : review && createBadge(reviewText, REVIEW_SEVERITIES[review.verdict]),
      ),
    ),
    canWrite() && event.teachable && createReviewButtons(event, isTeaching),
  );
}

function createReviewButtons({ id, class: className, crop }, disabled) {
  const submitReview = (wrong) => requestChange("teach", { class: className, events: [id], wrong });
  const renameEvent = () =>
    openEditor({
      title: className ? `Detected as “${className}”` : "Name this object",
      examples: [{ thumbnail: crop, event: id }],
    });
  const props = { className: "flat", disabled };
  return createRow(
    className && createButton("Confirm", () => submitReview(false), props),
    createButton(className ? "Rename…" : "Name…", renameEvent, props),
    className && createButton("Wrong", () => submitReview(true), props),
  );
}
