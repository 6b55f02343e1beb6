"""The result type of every detector."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from rtiod_runtime.errors import RtiodError

if TYPE_CHECKING:
    from rtiod_runtime.utils.images import ImageLike


class Names(list[str]):
    """A list of class names. Comparing it with one name returns a boolean mask, as for an array."""

    def __eq__(self, other: object) -> Any:
        return np.array([name == other for name in self], bool) if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> Any:
        return ~(self == other) if isinstance(other, str) else super().__ne__(other)


@dataclass(frozen=True, eq=False)
class Detections:
    """In descending order of score. A mask, a slice or indices select a subset: `result[result.scores > 0.8]`."""

    xyxy: np.ndarray  # [N, 4], in the frame's pixels
    scores: np.ndarray  # [N]
    class_ids: np.ndarray  # [N], indices into `classes`
    classes: tuple[str, ...]  # every class of the model
    model_version: int
    track_ids: np.ndarray | None = None  # [N], in a stream
    model_id: str = ""  # identifies the version by its content; empty for a network that is not stored

    @property
    def names(self) -> Names:
        return Names(self.classes[index] for index in self.class_ids)

    def __len__(self) -> int:
        return len(self.scores)

    def __getitem__(self, index: int | slice | list[int] | np.ndarray) -> "Detections":
        if isinstance(index, bool | np.bool_):  # NumPy would take it to mean all or nothing
            raise TypeError("index with one boolean for each detection, as in result[result.names == 'stop']")
        rows = np.atleast_1d(np.arange(len(self))[index])
        columns = {name: value[rows] for name, value in vars(self).items() if isinstance(value, np.ndarray)}
        return replace(self, **columns)  # type: ignore[arg-type]

    def draw(self, image: "ImageLike") -> np.ndarray:
        """Return a BGR copy of `image` with the boxes, names and scores drawn on it."""
        from rtiod_runtime.utils.drawing import annotate_frame
        from rtiod_runtime.utils.images import to_bgr_array

        return annotate_frame(to_bgr_array(image), self)

    def to_supervision(self) -> Any:
        """Return a `supervision.Detections`, with the class names in `data["class_name"]`."""
        try:
            import supervision
        except ModuleNotFoundError:
            raise RtiodError("supervision is not installed; run `pip install supervision`") from None
        return supervision.Detections(
            xyxy=self.xyxy.copy(),
            confidence=self.scores.copy(),
            class_id=self.class_ids.copy(),
            tracker_id=None if self.track_ids is None else self.track_ids.copy(),
            data={"class_name": np.array(self.names, str)},
        )

    def to_list(self) -> list[dict[str, Any]]:
        """Return the records of the `detections` key in the JSON lines of `detect` and `serve`."""
        records = [
            {"class": name, "score": round(score, 4), "box": [round(value, 2) for value in box]}
            for name, score, box in zip(self.names, self.scores.tolist(), self.xyxy.tolist(), strict=True)
        ]
        if self.track_ids is None:
            return records
        return [{**record, "track_id": track} for record, track in zip(records, self.track_ids.tolist(), strict=True)]


def compute_centre_containment(xyxy: np.ndarray, regions: np.ndarray) -> np.ndarray:
    """Return the mask [N, M] of whether the centre of each box of `xyxy` [N, 4] lies in each of `regions` [M, 4]."""
    centres = (xyxy[:, None, :2] + xyxy[:, None, 2:]) / 2
    return ((regions[:, :2] <= centres) & (centres <= regions[:, 2:])).all(-1)


def compute_pairwise_iou(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    """Return the intersection over union [A, B] of xyxy boxes `a` [A, 4] and `b` [B, 4]."""
    (left_a, top_a, right_a, bottom_a), (left_b, top_b, right_b, bottom_b) = a.T[..., None], np.ascontiguousarray(b.T)
    # One allocation, since page faults in temporary arrays would take most of the time.
    intersections, heights, scratch = np.empty((3, len(a), len(b)), np.result_type(a, b, np.float32))
    np.minimum(right_a, right_b, out=intersections)
    intersections -= np.maximum(left_a, left_b, out=scratch)
    np.minimum(bottom_a, bottom_b, out=heights)
    heights -= np.maximum(top_a, top_b, out=scratch)
    np.maximum(intersections, 0, out=intersections)
    intersections *= np.maximum(heights, 0, out=heights)
    unions = np.add((right_a - left_a) * (bottom_a - top_a), (right_b - left_b) * (bottom_b - top_b), out=scratch)
    unions -= intersections
    return np.divide(intersections, np.maximum(unions, 1e-9, out=unions), out=intersections)
