// Images that the user drops, pastes or selects. They form one batch, which is taught as one class.

import { postJson } from "./api.js";
import { getElement } from "./dom.js";
import { isActiveSession, loadIntoEditor, openEditor } from "./editor.js";
import { formatCount } from "./formatting.js";
import { showImages } from "./players.js";
import { canWrite, reportErrors } from "./state.js";

const MAX_BATCH_SIZE = 64;
const WHOLE_IMAGE_BOX = [0, 0, 1e6, 1e6]; // the server clips a box to its image

// `examples` and `guesses` outlive the editor session, so that closing the editor does not discard the batch.
let batch = null;

export function registerImageInputs() {
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  document.ondragover = (event) => {
    if (hasFiles(event)) event.preventDefault();
    document.body.classList.toggle("dropping", hasFiles(event) && canWrite());
  };
  document.ondragleave = () => document.body.classList.remove("dropping");
  document.ondrop = (event) => {
    if (hasFiles(event)) event.preventDefault();
    document.body.classList.remove("dropping");
    addFiles([...event.dataTransfer.files]);
  };
  document.onpaste = (event) => addFiles([...event.clipboardData.files]);
  getElement("image-files").onchange = ({ target }) => {
    addFiles([...target.files]);
    target.value = "";
  };
}

/** Run `operation` after the earlier ones of `target`, then show the batch's examples in the editor. */
function updateBatch(target, operation) {
  if (!isActiveSession(target.session)) {
    target.session = openEditor({
      title: "Name these images",
      caption: "If an image shows more than the one object, click the object or drag around it.",
      examples: target.examples,
      onClose: (job) => job && (target.isSubmitted = true),
    });
  }
  const result = target.pending.then(operation);
  target.pending = result.catch(() => {}); // the editor shows the error
  const getFields = (fields) => ({ examples: [...target.examples], guesses: target.guesses, ...fields });
  loadIntoEditor(target.session, result.then(getFields));
}

function addFiles(files) {
  if (!files.length) return;
  if (!isActiveSession(batch?.session)) batch = { examples: [], guesses: [], pending: Promise.resolve() };
  const target = batch;
  updateBatch(target, async () => {
    const errors = [];
    const capacity = MAX_BATCH_SIZE - target.examples.length;
    for (const file of files.slice(0, capacity)) {
      await uploadImage(target, file).catch((error) => errors.push(error.message.replace("the upload", file.name)));
    }
    if (files.length > capacity) errors.push(`a batch holds ${MAX_BATCH_SIZE} images; add the rest afterwards`);
    if (target.examples.length) {
      const frames = target.examples.map(({ box: { clip, index } }) => ({ clip, index }));
      showImages(formatCount(frames.length, "image"), frames, (...selection) => selectObject(target, ...selection));
    }
    await reportErrors("Some images were skipped", () => errors.length && Promise.reject(new Error(errors.join(". "))));
  });
}

async function uploadImage(target, file) {
  const { id: clip } = await postJson("clips/upload", file);
  const { boxes, guesses } = await postJson(`clips/${clip}/0/track`, { box: WHOLE_IMAGE_BOX });
  if (!target.examples.length) target.guesses = [...guesses, file.name.replace(/\.\w+$/, "")];
  target.examples.push({ thumbnail: boxes[0].thumbnail, box: { clip, index: 0 } });
}

/**
 * Replace the example of the image `clip` with the object that `loadTrack()` resolves to, and keep the others.
 * Return false once the batch has been submitted: a selection is then taught by itself.
 */
function selectObject(target, clip, predictedClass, loadTrack) {
  if (target.isSubmitted) return false;
  updateBatch(target, async () => {
    const { boxes, guesses } = await loadTrack();
    const { thumbnail, ...box } = boxes[0];
    target.examples = target.examples.map((example) => (example.box.clip === clip ? { thumbnail, box } : example));
    target.guesses = [...guesses, ...target.guesses];
    return target.examples.length === 1 && { predictedClass };
  });
  return true;
}
