"""Mapillary's drawings of signs, and which of their meanings GTSDB's classes have."""

import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import cv2
import numpy as np

# Model-labelled.
MEANING_OF_GTSDB_CLASS = {
    **{f"speed limit {n}": f"regulatory--maximum-speed-limit-{n}" for n in (20, 30, 50, 60, 70, 80, 100, 120)},
    "restriction ends 80": "regulatory--end-of-maximum-speed-limit-80",
    "no overtaking": "regulatory--no-overtaking",
    "no overtaking (trucks)": "regulatory--no-overtaking-by-heavy-goods-vehicles",
    "priority at next intersection": "warning--crossroads",
    "priority road": "regulatory--priority-road",
    "give way": "regulatory--yield",
    "stop": "regulatory--stop",
    "no traffic both ways": "regulatory--road-closed-to-vehicles",
    "no trucks": "regulatory--no-heavy-goods-vehicles",
    "no entry": "regulatory--no-entry",
    "danger": "warning--other-danger",
    "bend left": "warning--curve-left",
    "bend right": "warning--curve-right",
    "bend": "warning--double-curve-first-left",
    "uneven road": "warning--uneven-road",
    "slippery road": "warning--slippery-road-surface",
    "road narrows": "warning--road-narrows-right",
    "construction": "warning--roadworks",
    "traffic signal": "warning--traffic-signals",
    "pedestrian crossing": "warning--pedestrians-crossing",
    "school crossing": "warning--children",
    "cycles crossing": "warning--bicycles-crossing",
    "snow": "warning--icy-road",
    "animals": "warning--wild-animals",
    "restriction ends": "regulatory--end-of-prohibition",
    "go right": "regulatory--turn-right-ahead",
    "go left": "regulatory--turn-left-ahead",
    "go straight": "regulatory--go-straight",
    "go right or straight": "regulatory--go-straight-or-turn-right",
    "go left or straight": "regulatory--go-straight-or-turn-left",
    "keep right": "regulatory--keep-right",
    "keep left": "regulatory--keep-left",
    "roundabout": "regulatory--roundabout",
    "restriction ends (overtaking)": "regulatory--end-of-no-overtaking",
    "restriction ends (overtaking (trucks))": "regulatory--end-of-no-overtaking-by-heavy-goods-vehicles",
}
# Other pictograms face either way, by country.
_CHIRAL_MEANINGS = re.compile(
    r"left|right|\d|path|stop$|parking$|text|limit|oncoming|two-way|distance|offset|junction|zone|scent"
)
_WORKING_SIDES = (64, 128)


@dataclass(frozen=True)
class Artwork:
    """A drawing resized to a square, with the coordinate maps that `restyle_drawing` needs."""

    colour: np.ndarray  # white outside the plate
    alpha: np.ndarray
    offsets: np.ndarray  # [side, side, 2], from the plate's centre to each pixel
    centre: np.ndarray
    edge_distance: np.ndarray  # [side, side, 2], 0 at the plate's edge and 1 around its symbol

    @classmethod
    def from_bgra(cls, bgra: np.ndarray, side: int) -> "Artwork":
        opacity = bgra[..., 3:] / np.float32(255)
        on_white = np.dstack((bgra[..., :3] * opacity + 255 * (1 - opacity), bgra[..., 3]))
        square = cv2.resize(on_white, (side, side), interpolation=cv2.INTER_AREA).round().astype(np.uint8)
        alpha = square[..., 3].copy()
        depth = cv2.distanceTransform(np.pad((alpha > 127).astype(np.uint8), 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
        grid = np.dstack(np.meshgrid(np.arange(side), np.arange(side))).astype(np.float32)
        centre = grid[alpha > 127].mean(0)
        edge_distance = (depth / depth.max() * 2.2 - 0.25).clip(0, 1)
        return cls(square[..., :3].copy(), alpha, grid - centre, centre, np.dstack((edge_distance, edge_distance)))


@dataclass(eq=False)
class Drawing:
    name: str  # family--meaning--variant
    bgra: np.ndarray

    def __post_init__(self) -> None:
        x, y, width, height = cv2.boundingRect((self.bgra[..., 3] > 127).astype(np.uint8))
        self.bgra = self.bgra[y : y + height, x : x + width]
        self.meaning = self.name.rpartition("--")[0]
        self.aspect = width / height
        self.may_mirror = not _CHIRAL_MEANINGS.search(self.meaning)
        self._artwork: dict[int, Artwork] = {}

    def get_artwork(self, size: float) -> Artwork:
        """Return the artwork at a resolution that suffices for a sign of `size` pixels."""
        side = _WORKING_SIDES[int(size > 80)]
        if side not in self._artwork:
            self._artwork[side] = Artwork.from_bgra(self.bgra, side)
        return self._artwork[side]

    @cached_property
    def outline(self) -> np.ndarray:
        """The convex hull [N, 2], with coordinates from -0.5 to 0.5."""
        hull = cv2.convexHull(cv2.findNonZero((self.bgra[..., 3] > 127).astype(np.uint8))).reshape(-1, 2)
        return (hull / (np.array(self.bgra.shape[1::-1]) - 1) - 0.5).astype(np.float32)

    @cached_property
    def has_red_rim(self) -> bool:
        """Whether the rim is red. Several countries give such signs a yellow field."""
        artwork = self.get_artwork(0)
        blue, green, red = artwork.colour[(artwork.alpha > 127) & (artwork.edge_distance[..., 0] < 0.2)].T.astype(int)
        return bool((red > np.maximum(blue, green) + 80).mean() > 0.4) and "stop" not in self.meaning


def create_striped_copies(drawing: Drawing, count: int, rng: np.random.Generator) -> list[Drawing]:
    """Return `count` copies of an "end of" sign with thin stripes instead of its bar; none for another sign."""
    height, width = drawing.bgra.shape[:2]
    x, y = np.meshgrid(np.linspace(0, 1, width), np.linspace(0, 1, height))
    dark, across = (drawing.bgra[..., :3].max(2) < 110) & (drawing.bgra[..., 3] > 127), x + y - 1
    middle = (np.abs(across) < 0.07) & (np.abs(x - y) < 0.4)
    if "end-of" not in drawing.meaning or drawing.meaning[-1].isdigit() or dark[middle].mean() < 0.9:
        return []
    bar = cv2.dilate((dark & (np.abs(across) < 0.2)).astype(np.uint8), np.ones((5, 5), np.uint8))
    plain = cv2.inpaint(drawing.bgra[..., :3].copy(), bar, 3, cv2.INPAINT_TELEA)
    copies = []
    for _ in range(count):
        stripes = np.linspace(-1, 1, rng.integers(3, 6)) * rng.uniform(0.07, 0.12)
        inked = np.abs(across[..., None] - stripes).min(2) < rng.uniform(0.006, 0.016)
        copies.append(Drawing(drawing.name, np.dstack((plain * ~inked[..., None], drawing.bgra[..., 3]))))
    return copies


def read_drawings(directory: Path) -> list[Drawing]:
    return [Drawing(path.stem, cv2.imread(str(path), cv2.IMREAD_UNCHANGED)) for path in sorted(directory.glob("*.png"))]
