// A north-up scatter plot of event positions in an equirectangular projection. It loads no map tiles.

import { h } from "./dom.js";
import { getClassColour } from "./labels.js";

const MARGIN = 24;
const HEIGHT = 220;
const METRES_PER_DEGREE = 111_320;
const MIN_EXTENT_METRES = 50;

/** Return [east, north] metres from the first of `positions`, for each position. */
function projectToMetres(positions) {
  const [origin] = positions;
  const wrapLongitude = (degrees) => ((degrees + 540) % 360) - 180;
  return positions.map(({ latitude, longitude }) => [
    wrapLongitude(longitude - origin.longitude) * METRES_PER_DEGREE * Math.cos((origin.latitude * Math.PI) / 180),
    (latitude - origin.latitude) * METRES_PER_DEGREE,
  ]);
}

function computeRange(values) {
  const [min, max] = [Math.min(...values), Math.max(...values)];
  return { centre: (min + max) / 2, extent: Math.max(max - min, MIN_EXTENT_METRES) };
}

/** `onSelect(position)` is called with the element of `positions` that the user clicks. */
export function createPositionPlot(positions, selectedId, onSelect) {
  const width = Math.min(900, innerWidth - 2 * MARGIN);
  const points = projectToMetres(positions);
  const [east, north] = [0, 1].map((axis) => computeRange(points.map((point) => point[axis])));
  const pixelsPerMetre = Math.min((width - 2 * MARGIN) / east.extent, (HEIGHT - 2 * MARGIN) / north.extent);
  const scaleBarMetres = 10 ** Math.floor(Math.log10(width / 3 / pixelsPerMetre));
  const scaleBarLabel = scaleBarMetres < 1000 ? `${scaleBarMetres} m` : `${scaleBarMetres / 1000} km`;
  const createMarker = (position, index) =>
    h("circle", {
      key: position.id,
      cx: width / 2 + (points[index][0] - east.centre) * pixelsPerMetre,
      cy: HEIGHT / 2 - (points[index][1] - north.centre) * pixelsPerMetre,
      r: position.id === selectedId ? 9 : 5,
      fill: position.class ? getClassColour(position.class) : "#fff",
      onclick: () => onSelect(position),
    });
  return h(
    "svg",
    { class: "plot", viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": "Event positions, north up" },
    h("path", { d: `M12 ${HEIGHT - 16}v5h${scaleBarMetres * pixelsPerMetre}v-5` }),
    h("text", { x: 16, y: HEIGHT - 17 }, scaleBarLabel),
    h("text", { x: 12, y: 20 }, "↑ N"),
    positions.map(createMarker),
  );
}
