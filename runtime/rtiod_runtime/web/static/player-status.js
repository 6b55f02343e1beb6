// The text below a player: source statistics and the list of detections.

import { createButton } from "./components.js";
import { h } from "./dom.js";
import { formatScore } from "./formatting.js";
import { getClassColour } from "./labels.js";
import { listObjects } from "./stage.js";
import { canWrite } from "./state.js";

const MAX_LISTED_WHILE_PLAYING = 24;
const SOURCE_STATE_LABELS = { waiting: "waiting for the first frame", down: "no frames; retrying", ended: "ended" };

/** `status` is an element of /health's `sources`, or null without a connection. */
export function describeSource(status) {
  if (!status?.up) return status ? SOURCE_STATE_LABELS[status.state] : "not connected";
  const frameRate = status.fps ? `${status.fps.toFixed(status.fps < 1 ? 2 : 1)} frames/s · ` : "";
  return `${frameRate}${Math.round(status.latency_ms)} ms · ${status.skipped} skipped`;
}

export function createDetectionList(view, isPaused, onSelect) {
  const objects = view ? listObjects(view) : [];
  const listedObjects = isPaused ? objects : objects.slice(0, MAX_LISTED_WHILE_PLAYING);
  const chips = listedObjects.map((object) => {
    const score = object.class && h("span", { className: "muted" }, ` ${formatScore(object.score)}`);
    const props = {
      className: object.class ? "chip coloured" : "chip unnamed",
      style: { "--colour": getClassColour(object.class ?? "") },
      disabled: !canWrite(),
    };
    const chip = createButton([object.class ?? "unnamed", score], () => onSelect(object), props);
    return h("li", { key: object.class ?? "" }, chip);
  });
  const omittedCount = objects.length - listedObjects.length;
  const summary = objects.length ? omittedCount > 0 && `and ${omittedCount} more` : "Nothing detected";
  return h(
    "ul",
    { className: "detections", "aria-label": "Detections", tabIndex: -1 },
    chips,
    view && summary && h("li", { className: "muted" }, summary),
  );
}
