// One player for each source, and the keyboard shortcuts of the most recently used player.

import { getElement, h, render } from "./dom.js";
import { Player } from "./player.js";
import { canWrite, state } from "./state.js";

const SHORTCUTS = {
  " ": (player) => player.togglePause(),
  ArrowLeft: (player) => player.stepFrames(-1),
  ArrowRight: (player) => player.stepFrames(1),
};

const placeholder = Object.assign(document.createElement("div"), { className: "panel placeholder" });
let sourcePlayers = [];
let imagePlayer = null;
let activePlayer = null;
let sourcesStamp = null;

function createPlayer(options) {
  const player = new Player(options);
  player.element.onpointerdown = () => (activePlayer = player);
  player.element.addEventListener("focusin", () => (activePlayer = player));
  return player;
}

export function renderPlayers() {
  if (!state.health) return;
  const names = state.health.sources.map((source) => source.name);
  // Clips do not survive a server restart, so the players are rebuilt then too.
  const stamp = JSON.stringify([names, state.updates?.server_id]);
  if (stamp !== sourcesStamp) {
    sourcesStamp = stamp;
    sourcePlayers = names.map((name, sourceIndex) => createPlayer({ name, sourceIndex }));
    [activePlayer, imagePlayer] = [sourcePlayers[0], null];
    getElement("players").replaceChildren(placeholder, ...sourcePlayers.map((player) => player.element));
  }
  placeholder.hidden = Boolean(sourcePlayers.length || imagePlayer);
  const hint = canWrite() && h("p", {}, "Drop images here to detect objects in them or to teach them.");
  render(placeholder, h("b", {}, "No source is being served."), hint);
  for (const player of [imagePlayer, ...sourcePlayers]) player?.renderControls();
}

/** Show uploaded images. See `Player` for `frames` and `interceptSelection`. */
export function showImages(name, frames, interceptSelection) {
  closeImages();
  activePlayer = imagePlayer = createPlayer({ name, frames, interceptSelection, onClose: closeImages });
  getElement("players").prepend(imagePlayer.element);
  renderPlayers();
}

function closeImages() {
  imagePlayer?.element.remove();
  [activePlayer, imagePlayer] = [sourcePlayers[0], null];
  renderPlayers();
}

document.addEventListener("keydown", (event) => {
  const controls = event.key === " " ? "input, select, button, summary, a" : "input, select, form";
  const hasModifier = event.altKey || event.ctrlKey || event.metaKey;
  if (!activePlayer || !(event.key in SHORTCUTS) || event.target.closest(controls) || hasModifier) return;
  event.preventDefault();
  SHORTCUTS[event.key](activePlayer);
});
