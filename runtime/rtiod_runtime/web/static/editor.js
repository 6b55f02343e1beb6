// The form in which the user names examples, or marks them as false positives.

import { createButton, createIconButton, createNote, createRow } from "./components.js";
import { getElement, h, renderPanel } from "./dom.js";
import { formatMessage } from "./formatting.js";
import { focusJob, submitJob } from "./jobs.js";
import { isSameName, searchNames } from "./names.js";
import { state } from "./state.js";

const MAX_SUGGESTIONS = 6;

const form = getElement("editor");
let activeSession = null;

export const isActiveSession = (session) => Boolean(session) && session === activeSession;

/**
 * Open the editor, and return its session. `options` has a `title`, and optionally:
 * - `examples`: each has a `thumbnail`, and a clip's `box`, a tray `object` id or an `event` id;
 * - `caption`, `guesses`, and `predictedClass`, the class that the model reported;
 * - `onClose(job)`, where `job` is undefined if nothing was submitted.
 */
export function openEditor(options) {
  const opener = activeSession?.opener ?? document.activeElement;
  activeSession = { examples: [], guesses: [], ...options, opener, excluded: new Set(), loading: null, error: "" };
  renderPanel("editor", false); // resets the text field
  renderEditor();
  // On a phone, the on-screen keyboard would cover the suggestions.
  (matchMedia("(pointer: fine)").matches ? form.elements.name : form).focus({ preventScroll: true });
  return activeSession;
}

/** Merge the fields that `promise` resolves to into `session`. A late result never affects another session. */
export function loadIntoEditor(session, promise) {
  const loading = promise
    .catch((error) => ({ error: error.message }))
    .then((fields) => {
      if (session.loading !== loading) return;
      Object.assign(session, { error: "", ...fields, loading: null });
      renderEditor();
    });
  session.loading = loading;
  renderEditor();
}

export function closeEditor(job) {
  if (!activeSession) return;
  const { opener, onClose } = activeSession;
  const hadFocus = form.contains(document.activeElement);
  activeSession = null;
  renderEditor();
  onClose?.(job);
  if (job) focusJob(job);
  else if (hadFocus) opener.focus({ preventScroll: true });
}

form.onsubmit = (event) => {
  event.preventDefault();
  submitExamples({ class: form.elements.name.value });
};
document.addEventListener("keydown", ({ key }) => key === "Escape" && closeEditor());

async function submitExamples(label) {
  const session = activeSession;
  if (session.isSubmitting) return;
  session.isSubmitting = true;
  try {
    await session.loading;
    const selected = session.examples.filter((example) => !session.excluded.has(example));
    if (!isActiveSession(session) || !selected.length) return;
    // Whole images and boxes are learned by different commands, so each kind is one job.
    const isWholeImage = ({ box }) => Boolean(box && !box.box);
    let job;
    for (const examples of [selected.filter(isWholeImage), selected.filter((example) => !isWholeImage(example))]) {
      if (!examples.length) continue;
      const collect = (field) => examples.flatMap((example) => example[field] ?? []);
      const references = { boxes: collect("box"), objects: collect("object"), events: collect("event") };
      job = await submitJob("teach", { ...label, ...references });
      examples.forEach((example) => session.excluded.add(example)); // a retry must not submit them again
    }
    if (isActiveSession(session)) closeEditor(job);
  } catch (error) {
    session.error = error.message;
    renderEditor();
  } finally {
    session.isSubmitting = false;
  }
}

function renderEditor() {
  renderPanel("editor", activeSession, activeSession && createForm(activeSession));
}

function createForm({ title, caption, examples, guesses, predictedClass, excluded, loading, error }) {
  const typedName = form.elements.name?.value.trim() ?? "";
  const classNames = state.model?.classes.map(({ name }) => name) ?? [];
  const suggestions = typedName
    ? [...searchNames(classNames, typedName), ...searchNames(state.catalogue, typedName)]
    : [...guesses, predictedClass ?? []].flat();
  const isExistingClass = classNames.some((name) => isSameName(name, typedName));
  const disabled = !loading && examples.every((example) => excluded.has(example));
  const markAsWrong = () => submitExamples({ class: predictedClass, wrong: true });
  const field = { name: "name", required: true, maxLength: 200, autocomplete: "off", autocapitalize: "none" };
  const handlers = { oninput: renderEditor, onkeydown: moveSuggestionFocus };
  return [
    h("h2", {}, h("span", {}, title), createIconButton("close", "Cancel (Esc)", () => closeEditor())),
    h("div", { className: "examples" }, examples.map(createExampleTile)),
    createNote(loading ? "Loading…" : caption),
    h("input", { ...field, ...handlers, placeholder: "What is it?", "aria-label": "Class name" }),
    h(
      "div",
      { className: "suggestions", onkeydown: moveSuggestionFocus },
      [...new Set(suggestions)].slice(0, MAX_SUGGESTIONS).map(createSuggestion),
    ),
    typedName && createNote(isExistingClass ? "More examples of an existing class." : "This will be a new class."),
    createNote(formatMessage(error), "error"),
    createRow(
      h("button", { className: "primary", disabled }, "Teach"),
      predictedClass && createButton("Mark as wrong", markAsWrong, { disabled, title: "This is a false alarm" }),
    ),
  ];
}

function createExampleTile(example, index) {
  const { excluded } = activeSession;
  const onchange = () => {
    if (!excluded.delete(example)) excluded.add(example);
    renderEditor();
  };
  const checkbox = { type: "checkbox", checked: !excluded.has(example), "aria-label": `Example ${index + 1}` };
  return h("label", {}, h("img", { src: example.thumbnail, alt: "" }), h("input", { ...checkbox, onchange }));
}

function createSuggestion(name) {
  const selectSuggestion = () => {
    form.elements.name.value = name;
    form.querySelector(".primary").focus();
    renderEditor();
  };
  return createButton(name, selectSuggestion, { key: name, className: "chip" });
}

function moveSuggestionFocus(event) {
  const controls = [form.elements.name, ...form.querySelectorAll(".suggestions button")];
  const offset = { ArrowDown: 1, ArrowUp: -1 }[event.key];
  if (!offset) return;
  event.preventDefault();
  controls[controls.indexOf(event.target) + offset]?.focus();
}
