// Entry point. Each panel module renders its own section whenever the state changes.

import { renderActivity } from "./activity.js";
import { renderClasses } from "./classes.js";
import { renderEvents } from "./events.js";
import { renderFleet } from "./fleet.js";
import { renderHeader } from "./header.js";
import { registerImageInputs } from "./image-uploads.js";
import { renderInbox } from "./inbox.js";
import { renderPlayers } from "./players.js";
import { runPollLoop, subscribe } from "./state.js";
import { renderTray } from "./tray.js";
import { renderVersions } from "./versions.js";

/** The second click of a double click can land on a button that the first click moved under the pointer. */
function suppressRepeatedClick(event) {
  if (event.detail < 2 || !event.target.closest("button:not(.repeatable)")) return;
  event.preventDefault();
  event.stopPropagation();
}

document.addEventListener("click", suppressRepeatedClick, { capture: true });
[
  renderHeader,
  renderPlayers,
  renderTray,
  renderEvents,
  renderActivity,
  renderClasses,
  renderFleet,
  renderInbox,
  renderVersions,
].forEach(subscribe);
registerImageInputs();
runPollLoop();
