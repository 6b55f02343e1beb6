// Label layout that avoids boxes and other labels. Rectangles are [x1, y1, x2, y2] in screen pixels.

const LABEL_HEIGHT = 20; // as in player.css
const LABEL_PADDING = 12;
const LABEL_GAP = 2;
const MAX_OVERLAP_FRACTION = 0.15; // of a label's area
const MAX_OBSTACLE_AREA_RATIO = 8; // a label may cover a box that is this many times larger

const textContext = Object.assign(document.createElement("canvas").getContext("2d"), { font: "600 12px system-ui" });

export const computeArea = ([left, top, right, bottom]) => Math.max(0, right - left) * Math.max(0, bottom - top);

const computeIntersection = (a, b) =>
  computeArea([Math.max(a[0], b[0]), Math.max(a[1], b[1]), Math.min(a[2], b[2]), Math.min(a[3], b[3])]);

/** Return the top left corner of each label, or null where none fits. Earlier boxes have priority. */
export function layOutLabels(boxes, texts, width, height) {
  const occupied = [...boxes];
  return boxes.map(([left, top, right, bottom], index) => {
    const labelWidth = Math.min(width, textContext.measureText(texts[index]).width + LABEL_PADDING);
    const labelArea = labelWidth * LABEL_HEIGHT;
    const centredTop = (top + bottom - LABEL_HEIGHT) / 2;
    const candidates = [
      [left, top - LABEL_HEIGHT - LABEL_GAP],
      [right + LABEL_GAP, centredTop],
      [left - labelWidth - LABEL_GAP, centredTop],
      [left, bottom + LABEL_GAP],
    ].map(([x, y]) => {
      const corner = [Math.max(0, Math.min(x, width - labelWidth)), Math.max(0, Math.min(y, height - LABEL_HEIGHT))];
      return [...corner, corner[0] + labelWidth, corner[1] + LABEL_HEIGHT];
    });
    const obstacles = occupied.filter((box) => computeArea(box) < MAX_OBSTACLE_AREA_RATIO * labelArea);
    const overlaps = candidates.map((label) => obstacles.reduce((sum, box) => sum + computeIntersection(label, box), 0));
    const minOverlap = Math.min(...overlaps);
    if (minOverlap > MAX_OVERLAP_FRACTION * labelArea) return null;
    occupied.push(candidates[overlaps.indexOf(minOverlap)]);
    return occupied.at(-1).slice(0, 2);
  });
}

/** Return a light CSS colour that depends only on the class `name`. */
export function getClassColour(name) {
  const hash = [...name].reduce((sum, character) => (sum * 31 + character.codePointAt(0)) % 9973, 7);
  return `oklch(0.85 0.16 ${(hash * 137.5) % 360})`;
}
