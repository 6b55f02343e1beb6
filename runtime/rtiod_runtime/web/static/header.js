// The top of the page: health, model summary, access, alerts and the guide.

import { sendRequest, setToken } from "./api.js";
import { createBadge, createButton, createIconButton } from "./components.js";
import { getElement, h, render, renderPanel } from "./dom.js";
import { formatCount, formatMessage } from "./formatting.js";
import { canWrite, invalidateState, notifySubscribers, reportErrors, state } from "./state.js";

const HEALTH_SEVERITIES = { ok: "success", degraded: "warning", down: "error" };

export function renderHeader() {
  render(getElement("health"), createHealthBadge());
  render(getElement("model"), state.model && createModelSummary(state.model));
  render(getElement("access"), createAccessControl());
  render(getElement("warnings"), listWarnings().map(createWarning));
  render(getElement("alerts"), (state.connected || state.unauthorized) && [...state.errors].map(createErrorAlert));
  const guide = state.connected && state.updates?.guide;
  renderPanel("guide", guide, guide && guide.steps.map((_, index) => createGuideStep(guide, index)));
}

function createHealthBadge() {
  if (state.connected) return createBadge(state.health.status, HEALTH_SEVERITIES[state.health.status]);
  return createBadge(state.unauthorized ? "token needed" : "not connected", "error");
}

const createModelSummary = ({ version, model_id, classes, backend, precision, input_size }) => [
  state.health.vehicle_id && `${state.health.vehicle_id} · `,
  h("b", {}, `version ${version}`),
  ` · ${formatCount(classes.length, "class", "classes")}`,
  h(
    "span",
    { className: "detail" },
    ` · ${backend} ${precision} · ${input_size.join("×")} · `,
    h("code", { title: "Model id: equal for models with the same content" }, model_id),
  ),
];

function createAccessControl() {
  if (state.unauthorized) return createTokenForm("Token");
  if (!state.connected || !state.access) return null;
  if (canWrite()) return createButton("Teach from images…", () => getElement("image-files").click());
  return state.access.read_only ? h("span", { className: "muted" }, "read-only") : createTokenForm("Write token");
}

function createTokenForm(label) {
  const field = { type: "password", name: "token", placeholder: label, "aria-label": label, required: true };
  return h("form", { className: "row", onsubmit: submitToken }, h("input", field), h("button", {}, "Unlock"));
}

function submitToken(event) {
  event.preventDefault();
  const token = event.target.token.value.trim();
  reportErrors("The page is still locked", async () => {
    const access = await sendRequest("GET", "access", undefined, token).catch(() => null);
    if (!(state.unauthorized ? access : access?.may_write)) throw new Error("the server does not accept that token");
    setToken(token);
    invalidateState();
  });
}

function listWarnings() {
  if (state.unauthorized) return ["The server is running, but its token has changed. Enter the new token."];
  return state.connected ? [state.health.problem, state.health.gpu_unused, ...state.health.warnings] : [];
}

const createWarning = (text) => text && h("p", { className: "alert" }, formatMessage(text));

function createErrorAlert([title, message]) {
  const dismissAlert = () => state.errors.delete(title) && notifySubscribers();
  return h(
    "p",
    { key: title, className: "alert error" },
    h("span", {}, `${title}: ${formatMessage(message)}`),
    createIconButton("close", "Dismiss", dismissAlert),
  );
}

function createGuideStep({ steps, current }, index) {
  const { title, text, pictures } = steps[index];
  const className = index < current ? "completed" : index > current ? "upcoming" : "current";
  return h(
    "li",
    { key: "step", className, "aria-current": index === current && "step" },
    h("div", {}, h("b", {}, title), h("p", {}, text)),
    pictures.map((src) => h("img", { src, alt: "" })),
  );
}
