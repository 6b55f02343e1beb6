// The model directory's versions, newest first.

import { createBadge, createButton, createHeading, createNote, createRow } from "./components.js";
import { h, renderPanel } from "./dom.js";
import { formatCount, formatDateTime, formatMessage } from "./formatting.js";
import { confirmChange } from "./jobs.js";
import { canWrite, state } from "./state.js";

export function renderVersions() {
  const items = state.versions.map(createItem).reverse();
  const list = h("ul", { className: "items scrollable" }, items);
  renderPanel("versions", items.length, createHeading("Versions", items.length), list);
}

function confirmSwitch(version) {
  const text = "Every change that this version does not contain stops applying. To revert one change, use its Undo.";
  confirmChange({ title: `Switch to version ${version}?`, text, action: "Switch" }, "rollback", { to: version });
}

/** Replace the input file name of a change made in the page, as in "learn page-flood.json", with its subject. */
const describeOrigin = (madeBy) => madeBy.replace(/^learn page-(.*?)(\.json)?$/, "teach $1").replace(/^classes /, "");

function createItem(entry) {
  const { version, current, model_id, created, classes, made_by, has_report, rejected, problem, warnings } = entry;
  const isServed = version === state.health.model_version && model_id === state.health.model_id;
  const timestamp = Date.parse(created) / 1000;
  const switchProps = { className: "flat", "aria-label": `Switch to version ${version}` };
  return h(
    "li",
    { key: version, tabIndex: -1 },
    createRow(
      h("span", { className: "clamped", title: model_id ?? "" }, h("b", {}, `${version} `), describeOrigin(made_by)),
      has_report && h("a", { href: `versions/${version}/report`, target: "_blank" }, "report"),
      isServed && createBadge("serving", "success"),
      !current && classes > 0 && canWrite() && createButton("Use", () => confirmSwitch(version), switchProps),
    ),
    classes > 0 &&
      createNote(formatCount(classes, "class", "classes") + (timestamp ? ` · ${formatDateTime(timestamp)}` : "")),
    !(isServed && rejected) && createNote(formatMessage(problem), "warning"),
    warnings.map((warning) => createNote(formatMessage(warning), "warning")),
  );
}
