// Groups of similar objects that the model proposed but did not classify.

import { deleteResource, getJson } from "./api.js";
import { createButton, createHeading, createIconButton, createNote, createRow } from "./components.js";
import { getElement, h, renderPanel } from "./dom.js";
import { openEditor } from "./editor.js";
import { focusJob, requestChange } from "./jobs.js";
import { canWrite, getJobs, isPending, reportErrors, state } from "./state.js";

const INITIAL_GROUP_COUNT = 8;
const THUMBNAIL_COUNT = 4;
const MIN_RELOAD_INTERVAL_MS = 2500;

let groups = [];
let showsAllGroups = false;
let lastLoad = { stamp: null, time: -Infinity };
const jobIdsByGroup = new Map();

const findGroupJob = (groupId) => getJobs().find((job) => job.id === jobIdsByGroup.get(groupId));

export function renderTray() {
  const isVisible = canWrite() && state.health.sources.length > 0;
  const stamp = `${state.updates?.tray_stamp} ${state.health?.model_id}`;
  const isOutdated = stamp !== lastLoad.stamp && performance.now() > lastLoad.time + MIN_RELOAD_INTERVAL_MS;
  if (isVisible && state.connected && isOutdated) loadGroups(stamp);
  const showAllGroups = () => ((showsAllGroups = true), loadGroups(stamp));
  renderPanel(
    "tray",
    isVisible,
    createHeading("Seen, but not named"),
    groups.length
      ? h("ul", { className: "cards" }, groups.map(createGroupCard))
      : createNote("Objects that the model cannot name appear here."),
    !showsAllGroups && groups.length === INITIAL_GROUP_COUNT && createButton("Show more", showAllGroups),
  );
}

function loadGroups(stamp) {
  lastLoad = { stamp, time: performance.now() };
  reportErrors("The unnamed objects could not be loaded", async () => {
    const finishedGroupIds = [...jobIdsByGroup.keys()].filter((id) => !isPending(findGroupJob(id) ?? {}));
    const loadedGroups = await getJson(showsAllGroups ? "tray" : `tray?limit=${INITIAL_GROUP_COUNT}`);
    for (const id of finishedGroupIds) jobIdsByGroup.delete(id);
    // Cards keep their order while the pointer or the focus is in the panel.
    const getRank = (group) => groups.findIndex(({ id }) => id === group.id) + 1 || Infinity;
    if (getElement("tray").matches(":hover, :focus-within")) loadedGroups.sort((a, b) => getRank(a) - getRank(b) || 0);
    groups = loadedGroups;
    renderTray();
  });
}

function createGroupCard({ id, sightings, guesses, objects }) {
  const job = findGroupJob(id);
  const disabled = Boolean(job) && (isPending(job) || job.state === "done");
  const recordJob = (submittedJob) => submittedJob && jobIdsByGroup.set(id, submittedJob.id);
  const editGroup = () =>
    openEditor({
      title: "Name these objects",
      caption: objects.length > 1 && "Untick any that do not belong.",
      examples: objects.map((object) => ({ thumbnail: object.thumbnail, object: object.id })),
      guesses,
      onClose: recordJob,
    });
  // Accepting the guess teaches only the crops that the card shows.
  const visibleObjects = objects.slice(0, THUMBNAIL_COUNT);
  const acceptGuess = async () => {
    const request = { class: guesses[0], objects: visibleObjects.map((object) => object.id) };
    const submittedJob = await requestChange("teach", request);
    recordJob(submittedJob);
    focusJob(submittedJob);
  };
  const dismissGroup = () =>
    reportErrors("The group was not dismissed", () => deleteResource(`tray/${id}`)).then(() => loadGroups(null));
  const thumbnails = visibleObjects.map((object) => h("img", { key: object.id, src: object.thumbnail, alt: "" }));
  const label = `Name this group${guesses[0] ? `, perhaps ${guesses[0]}` : ""}`;
  const guessProps = { className: "guess", disabled, title: `Teach these as ${guesses[0]}` };
  return h(
    "li",
    { key: id, className: "card" },
    createButton(thumbnails, editGroup, { className: "crops", disabled, "aria-label": label }),
    guesses[0] && createButton(`${guesses[0]}?`, acceptGuess, guessProps),
    createRow(
      createButton("Name…", editGroup, { className: "flat", disabled }),
      h("span", { className: "muted" }, disabled ? "teaching" : `seen ${sightings}×`),
      createIconButton("close", "Dismiss these and similar objects", dismissGroup, { disabled }),
    ),
  );
}
