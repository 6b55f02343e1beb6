// One frame with its box overlay. The user selects or draws a box by mouse, touch or keyboard.

import { h, render } from "./dom.js";
import { formatScore } from "./formatting.js";
import { computeArea, getClassColour, layOutLabels } from "./labels.js";

const DRAG_THRESHOLD_PX = 6; // in screen pixels; a shorter drag is a click
const CLICK_TOLERANCE_PX = 12; // in screen pixels
const MIN_KEYBOARD_BOX_SIDE = 8; // in frame pixels
const KEY_STEP_FRACTION = 0.01; // of the frame width
const ARROW_DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

/** An image element is not used, because the browser would cache every frame. */
function decodeDataUrl(dataUrl) {
  const binary = atob(dataUrl.slice(dataUrl.indexOf(",") + 1));
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) bytes[index] = binary.charCodeAt(index);
  return createImageBitmap(new Blob([bytes]));
}

/** Return the detections of `view`, followed by its unnamed objects. */
export const listObjects = (view) => [...view.detections, ...view.unnamed.map((box) => ({ box }))];

const createBoxStyle = ([left, top, right, bottom]) => ({
  translate: `${left}px ${top}px`,
  width: `${right - left}px`,
  height: `${bottom - top}px`,
});

export class Stage {
  element = Object.assign(document.createElement("div"), { className: "stage", tabIndex: -1 });
  view = null;
  selection = null; // [x1, y1, x2, y2] in frame pixels
  #canvas = this.element.appendChild(document.createElement("canvas"));
  #overlay = this.element.appendChild(document.createElement("div"));
  #screenWidth = 0;
  #pressPoint = null;
  #isDragging = false;
  #isKeyboardSelection = false;

  /**
   * `onInteractionStart()` precedes `onSelect(object)`. The object is a detection, a `{ box }`, a `{ point }` where
   * the click hit no box, or null if the selection is cancelled.
   */
  constructor(onInteractionStart, onSelect) {
    Object.assign(this, { onInteractionStart, onSelect });
    Object.assign(this.#canvas, { role: "img", ariaLabel: "The frame. Its objects are listed below." });
    this.element.onpointerdown = (event) => this.#handlePointerDown(event);
    this.element.onpointermove = (event) => this.#handlePointerMove(event);
    this.element.onpointerup = (event) => this.#handlePointerUp(event);
    this.element.onpointercancel = () => (this.#pressPoint = null);
    // After a tap, the compatibility mouse events would hit the editor that the tap has just opened.
    this.element.ontouchend = (event) => event.cancelable && event.preventDefault();
    new ResizeObserver(([{ contentRect }]) => {
      this.#screenWidth = contentRect.width;
      this.#renderOverlay();
    }).observe(this.element);
  }

  /** Replace the image and its boxes together, unless `isStillNeeded()` is false after decoding. */
  async showView(view, isStillNeeded) {
    const image = await decodeDataUrl(view.image);
    if (!isStillNeeded()) return image.close();
    if (this.#canvas.width !== image.width || this.#canvas.height !== image.height) {
      Object.assign(this.#canvas, { width: image.width, height: image.height });
      this.element.style.setProperty("--aspect", view.width / view.height);
    }
    this.#canvas.getContext("bitmaprenderer", { alpha: false }).transferFromImageBitmap(image);
    this.view = view;
    this.#renderOverlay();
  }

  setSelection(box, isKeyboardSelection = false) {
    this.selection = box;
    this.#isKeyboardSelection = isKeyboardSelection;
    this.#renderOverlay();
  }

  startKeyboardBox() {
    const [x, y, halfSide] = [this.view.width / 2, this.view.height / 2, this.view.height / 16];
    this.setSelection([x - halfSide, y - halfSide, x + halfSide, y + halfSide], true);
    this.#overlay.querySelector(".selection").focus();
  }

  /** Screen pixels per frame pixel. */
  get #scale() {
    return this.#screenWidth / this.view.width;
  }

  #renderOverlay() {
    if (!this.view || !this.#screenWidth) return;
    const toScreen = (box) => box.map((coordinate) => coordinate * this.#scale);
    const objects = listObjects(this.view);
    const boxes = objects.map(({ box }) => toScreen(box));
    const texts = objects.map((object) => (object.class ? `${object.class} ${formatScore(object.score)}` : "?"));
    const colours = objects.map((object) => (object.class ? getClassColour(object.class) : "#fff"));
    const createBox = (box, index) =>
      h("div", {
        className: objects[index].class ? "box" : "box unnamed",
        style: { ...createBoxStyle(box), "--colour": colours[index] },
      });
    const createLabel = (corner, index) => {
      const style = corner && { translate: `${corner[0]}px ${corner[1]}px`, "--colour": colours[index] };
      return corner && h("div", { className: "label", "aria-hidden": true, style }, texts[index]);
    };
    render(
      this.#overlay,
      boxes.map(createBox),
      layOutLabels(boxes, texts, this.#screenWidth, this.view.height * this.#scale).map(createLabel),
      this.selection &&
        h("div", {
          className: "selection",
          style: createBoxStyle(toScreen(this.selection)),
          tabIndex: this.#isKeyboardSelection ? 0 : -1,
          role: "application",
          "aria-label": "New box. Arrows move it, Shift and arrows resize it, Enter names it.",
          onkeydown: (event) => this.#handleKeyDown(event),
        }),
      this.#isKeyboardSelection &&
        h("div", { className: "hint" }, "Arrows move · Shift+arrows resize · Alt for fine steps · Enter names"),
    );
  }

  #toFramePoint({ clientX, clientY }) {
    const { left, top, width, height } = this.element.getBoundingClientRect();
    const clamp = (fraction) => Math.max(0, Math.min(1, fraction));
    return [clamp((clientX - left) / width) * this.view.width, clamp((clientY - top) / height) * this.view.height];
  }

  #handlePointerDown(event) {
    if (!this.view || event.button || !event.isPrimary || !this.element.classList.contains("teachable")) return;
    this.#pressPoint = this.#toFramePoint(event);
    this.#isDragging = false;
    this.element.setPointerCapture(event.pointerId);
    // A touch may turn out to be a scroll gesture.
    if (event.pointerType !== "touch") this.onInteractionStart();
  }

  #handlePointerMove(event) {
    if (!this.#pressPoint || !event.isPrimary) return;
    const [[x1, y1], [x2, y2]] = [this.#pressPoint, this.#toFramePoint(event)];
    const shorterSide = Math.min(Math.abs(x2 - x1), Math.abs(y2 - y1)) * this.#scale;
    const isScrolling = event.pointerType === "touch" && !this.element.classList.contains("paused");
    this.#isDragging ||= shorterSide > DRAG_THRESHOLD_PX && !isScrolling;
    if (this.#isDragging) this.setSelection([Math.min(x1, x2), Math.min(y1, y2), Math.max(x1, x2), Math.max(y1, y2)]);
  }

  #handlePointerUp(event) {
    if (!this.#pressPoint || !event.isPrimary) return;
    const [x, y] = this.#pressPoint;
    this.#pressPoint = null;
    this.onInteractionStart();
    if (this.#isDragging) return this.onSelect({ box: this.selection });
    const computeDistance = ({ box }) =>
      Math.hypot(Math.max(box[0] - x, 0, x - box[2]), Math.max(box[1] - y, 0, y - box[3]));
    const [nearest] = listObjects(this.view)
      .filter((object) => computeDistance(object) * this.#scale <= CLICK_TOLERANCE_PX)
      .sort((a, b) => computeDistance(a) - computeDistance(b) || computeArea(a.box) - computeArea(b.box));
    this.onSelect(nearest ?? { point: [x, y] });
  }

  #handleKeyDown(event) {
    if (event.key === "Enter" || event.key === "Escape") {
      this.onSelect(event.key === "Enter" ? { box: this.selection } : null);
    } else if (event.key in ARROW_DIRECTIONS) {
      const step = event.altKey ? 1 : KEY_STEP_FRACTION * this.view.width;
      const [x, y] = ARROW_DIRECTIONS[event.key].map((direction) => direction * step);
      const offsets = event.shiftKey ? [0, 0, x, y] : [x, y, x, y];
      const box = this.selection.map((coordinate, index) => coordinate + offsets[index]);
      const isInside = box[0] >= 0 && box[1] >= 0 && box[2] <= this.view.width && box[3] <= this.view.height;
      if (isInside && Math.min(box[2] - box[0], box[3] - box[1]) >= MIN_KEYBOARD_BOX_SIDE) this.setSelection(box, true);
    } else return;
    event.preventDefault();
    event.stopPropagation();
  }
}
