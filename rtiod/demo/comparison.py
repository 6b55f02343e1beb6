"""Counts detections on the demo's route before and after learning, and renders them side by side."""

from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rtiod.data.dataset import LabelledImage
from rtiod.data.synthetic.drive import HEIGHT
from rtiod.data.synthetic.route import FPS, FRAMES_PER_SIGN, ROUTE
from rtiod_runtime.inference.detections import Detections, compute_pairwise_iou
from rtiod_runtime.utils.drawing import annotate_frame, draw_label
from rtiod_runtime.utils.images import write_image
from rtiod_runtime.utils.video_writer import VideoWriter

_STILL_INDICES = (FRAMES_PER_SIGN + 2, 2 * FRAMES_PER_SIGN + 2)  # both new signs, then one beside a known sign


class ClassCounts(NamedTuple):
    """Numbers of frames."""

    name: str
    in_view: int
    before: int
    after: int
    second_vehicle: int


def count_detections(frames: Sequence[LabelledImage], *runs: Sequence[Detections]) -> list[ClassCounts]:
    """`runs` holds the detections in each frame: before, after, and on the second vehicle."""
    counters = [Counter(ROUTE[label] for frame in frames for label in frame.labels)]
    for run in runs:
        pairs = zip(frames, run, strict=True)
        counters.append(Counter(name for frame, detections in pairs for name in _match_objects(frame, detections)))
    return [ClassCounts(name, *(counter[name] for counter in counters)) for name in ROUTE]


def render_comparison(
    frames: Sequence[LabelledImage],
    before: Sequence[Detections],
    after: Sequence[Detections],
    image_path: Path,
    video_path: Path,
) -> None:
    stills = []
    with VideoWriter(video_path, FPS) as writer:
        for index, frame in enumerate(frames):
            panels = []
            for title, detections in (("before", before[index]), ("after", after[index])):
                panels.append(annotate_frame(frame.read(), detections))
                draw_label(panels[-1], f"{title} learning", 12, 44, (255, 255, 255), 0.9)
            writer.write(pair := np.hstack(panels))
            if index in _STILL_INDICES:
                stills.append(pair[: HEIGHT * 3 // 4])
    write_image(image_path, np.vstack(stills))


def _match_objects(frame: LabelledImage, detections: Detections) -> Iterator[str]:
    """Yield the class name of each box of `frame` that a detection of that class overlaps."""
    for label, ious in zip(frame.labels, compute_pairwise_iou(frame.xyxy, detections.xyxy), strict=True):
        if ROUTE[label] in detections[ious > 0.5].names:
            yield ROUTE[label]
