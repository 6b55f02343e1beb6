// Playback of one source, or of uploaded images. Pausing affects only this page; the stream continues.

import { getJson, postJson, sleep } from "./api.js";
import { createIconButton } from "./components.js";
import { h, render } from "./dom.js";
import { closeEditor, isActiveSession, loadIntoEditor, openEditor } from "./editor.js";
import { formatVideoPosition } from "./formatting.js";
import { createDetectionList, describeSource } from "./player-status.js";
import { Stage } from "./stage.js";
import { canWrite, reportErrors, state } from "./state.js";

const FRAME_INTERVAL_MS = 80;
const THROTTLED_FRAME_INTERVAL_MS = 330;
const HIGH_LOAD_PERCENT = 90;
const RETRY_INTERVAL_MS = 500;

/** A browser on the serving machine takes CPU time from detection once the cores are saturated. */
const isCompetingForCpu = () =>
  /^(localhost|127\.[\d.]+|\[::1\])$/.test(location.hostname) && state.health.cpu_percent > HIGH_LOAD_PERCENT;

export class Player {
  element = Object.assign(document.createElement("figure"), { className: "player panel" });
  #stage = new Stage(
    () => this.#pauseForSelection(),
    (object) => this.#selectObject(object),
  );
  #controls = document.createElement("figcaption");
  #isPaused;
  #resumeAfterEditor = false;
  #editorSession = null;
  #frames; // while paused: { clip, index }
  #frameIndex = 0;
  #duration = null;
  #pendingTask = Promise.resolve();
  #displayedModelId = null;

  /**
   * A source has a `sourceIndex`. Uploaded images have `frames`, `onClose()` and
   * `interceptSelection(clip, predictedClass, loadTrack)`, which returns whether it has handled a selection.
   */
  constructor({ name, sourceIndex = null, frames = [], onClose = null, interceptSelection = null }) {
    Object.assign(this, { name, sourceIndex, onClose, interceptSelection });
    this.element.append(this.#stage.element, this.#controls);
    this.#frames = frames;
    this.#isPaused = sourceIndex === null;
    if (this.#isPaused) this.#enqueueDisplay(() => this.#showFrame(0));
    else this.#runPlayback();
  }

  togglePause() {
    if (this.sourceIndex === null || !this.#stage.view) return;
    this.#isPaused = !this.#isPaused;
    this.#frames = [];
    this.#clearSelection();
    const { frame, position } = this.#stage.view;
    if (this.#isPaused && canWrite()) this.#enqueueDisplay(() => this.#loadClip({ frame, position }));
    this.renderControls();
  }

  stepFrames(offset) {
    if (!canWrite() || !this.#stage.view) return;
    if (!this.#isPaused) this.togglePause();
    this.#clearSelection();
    this.#enqueueDisplay(async () => {
      const hasFrame = () => this.#frames[this.#frameIndex + offset];
      if (!hasFrame() && this.#duration) await this.#loadClip({ position: this.#stage.view.position });
      if (hasFrame()) await this.#showFrame(this.#frameIndex + offset);
    });
  }

  renderControls() {
    const status = state.connected ? state.health.sources[this.sourceIndex] : null;
    const isStale = this.sourceIndex !== null && !this.#isPaused && !status?.up && status?.state !== "ended";
    const classes = { paused: this.#isPaused, teachable: canWrite(), stale: isStale };
    for (const [name, isSet] of Object.entries(classes)) this.#stage.element.classList.toggle(name, isSet);
    // Each new model version detects in the paused frame again.
    if (this.#frames.length && this.#displayedModelId && this.#displayedModelId !== state.health.model_id) {
      this.#displayedModelId = null;
      this.#enqueueDisplay(() => this.#frames.length && this.#showFrame(this.#frameIndex));
    }
    const onSelect = (object) => (this.#pauseForSelection(), this.#selectObject(object));
    const detectionList = createDetectionList(!isStale && this.#stage.view, this.#isPaused, onSelect);
    render(this.#controls, this.#createToolbar(status), detectionList);
  }

  /** Each frame is requested after the previous one arrives, so a slow link lowers only its own frame rate. */
  async #runPlayback() {
    await sleep(0);
    const isPlaying = () => !this.#isPaused && !document.hidden && state.connected;
    while (this.element.isConnected) {
      const interval = sleep(isCompetingForCpu() ? THROTTLED_FRAME_INTERVAL_MS : FRAME_INTERVAL_MS);
      try {
        const query = this.#stage.view ? `?after=${this.#stage.view.frame}` : "";
        const view = isPlaying() && (await getJson(`sources/${this.sourceIndex}/view${query}`));
        if (view) await this.#stage.showView(view, isPlaying).then(() => this.renderControls());
        else if (isPlaying() && !state.health.sources[this.sourceIndex]?.up) await sleep(RETRY_INTERVAL_MS);
      } catch {
        await sleep(RETRY_INTERVAL_MS); // the header shows the connection state
      }
      await interval;
    }
  }

  /** Tasks run in order, so that every key press counts. */
  #enqueueTask(task) {
    const result = this.#pendingTask.then(task);
    this.#pendingTask = result.catch(() => {}); // the caller reports the error
    return result;
  }

  #enqueueDisplay(task) {
    reportErrors("The frame cannot be shown", () => this.#enqueueTask(() => this.#isPaused && task()));
  }

  async #loadClip(frameReference) {
    const clip = await postJson("clips", { source: this.sourceIndex, ...frameReference });
    if (!this.#isPaused) return;
    this.#frames = clip.positions.map((_, index) => ({ clip: clip.id, index }));
    this.#duration = clip.duration;
    await this.#showFrame(clip.start);
  }

  async #showFrame(frameIndex) {
    const [{ clip, index }, modelId] = [this.#frames[frameIndex], state.health.model_id];
    await this.#stage.showView(await getJson(`clips/${clip}/${index}`), () => this.#isPaused);
    [this.#frameIndex, this.#displayedModelId] = [frameIndex, modelId];
    this.renderControls();
  }

  #clearSelection() {
    this.#resumeAfterEditor = false;
    this.#stage.setSelection(null);
  }

  #pauseForSelection() {
    if (this.#isPaused) return;
    this.togglePause();
    this.#resumeAfterEditor = true;
  }

  /** `object` has a `box`, with a `class` if it is a detection, or else a `point`. Null cancels the selection. */
  #selectObject(object) {
    this.#stage.setSelection(object?.box ?? null);
    if (!object) return closeEditor();
    const selectedView = this.#stage.view;
    const loadTrack = () => this.#enqueueTask(() => this.#trackObject(object, selectedView));
    if (this.interceptSelection?.(this.#frames[this.#frameIndex].clip, object.class, loadTrack)) return;
    this.#editorSession = openEditor({
      title: object.class ? `Detected as “${object.class}”` : "Name this object",
      predictedClass: object.class,
      onClose: () => (this.#resumeAfterEditor ? this.togglePause() : this.#stage.setSelection(null)),
    });
    const toEditorFields = ({ boxes, guesses }) => ({
      examples: boxes.map(({ thumbnail, ...box }) => ({ thumbnail, box })),
      caption: boxes.length > 1 && "The tracker added neighbouring frames. Untick any that are wrong.",
      guesses,
    });
    loadIntoEditor(this.#editorSession, loadTrack().then(toEditorFields));
  }

  async #trackObject({ box, point }, selectedView) {
    const { frame, position } = this.#stage.view;
    const isSameFrame = position === null ? frame === selectedView.frame : position === selectedView.position;
    if (!this.#frames.length || !isSameFrame) {
      this.#stage.setSelection(null);
      throw new Error("That frame is no longer available. Select the object in this one.");
    }
    const [{ clip, index }, session] = [this.#frames[this.#frameIndex], this.#editorSession];
    const track = await postJson(`clips/${clip}/${index}/track`, box ? { box } : { point });
    const isCurrent = !this.#stage.selection && (this.interceptSelection || isActiveSession(session));
    if (point && isCurrent) this.#stage.setSelection(track.boxes[0].box);
    return track;
  }

  #createToolbar(status) {
    const isSource = this.sourceIndex !== null;
    const hasClip = this.#frames.length > 1;
    const [icon, label] = this.#isPaused ? ["play", "Play (Space)"] : ["pause", "Pause (Space)"];
    const startKeyboardBox = () => (this.#pauseForSelection(), this.#stage.startKeyboardBox());
    const disabled = !this.#stage.view;
    return h(
      "div",
      { className: "toolbar" },
      isSource && createIconButton(`${icon} repeatable`, label, () => this.togglePause(), { key: "pause", disabled }),
      canWrite() &&
        (isSource || hasClip) && [
          createIconButton("previous repeatable", "Previous frame (←)", () => this.stepFrames(-1), { disabled }),
          createIconButton("next repeatable", "Next frame (→)", () => this.stepFrames(1), { disabled }),
        ],
      canWrite() && createIconButton("draw", "Draw a box with the keyboard", startKeyboardBox, { disabled }),
      hasClip ? this.#createSlider() : h("span", { className: "name", title: this.name }, h("bdi", {}, this.name)),
      h("span", { className: "rates" }, hasClip ? this.#describePosition() : isSource && describeSource(status)),
      this.onClose && createIconButton("close", "Close the images", this.onClose),
    );
  }

  #createSlider() {
    const onchange = ({ target: { valueAsNumber: value } }) => {
      this.#clearSelection();
      this.#enqueueDisplay(() => (this.#duration ? this.#loadClip({ position: value }) : this.#showFrame(value)));
    };
    const range = this.#duration
      ? { max: this.#duration, step: "any", value: this.#stage.view?.position }
      : { max: this.#frames.length - 1, step: 1, value: this.#frameIndex };
    return h("input", { type: "range", min: 0, ...range, onchange, "aria-label": "Position" });
  }

  #describePosition() {
    if (!this.#duration) return `${this.#frameIndex + 1} of ${this.#frames.length}`;
    return [this.#stage.view.position ?? 0, this.#duration].map(formatVideoPosition).join(" / ");
  }
}
