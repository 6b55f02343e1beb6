"""The demo's route, on which three signs are new to the starter."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from rtiod.data.coco_writer import write_coco
from rtiod.data.dataset import LabelledImage
from rtiod.data.synthetic.drive import SIGN_SPACING, Drive
from rtiod.data.synthetic.signs import NEW_SIGNS
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.utils.video_writer import VideoWriter

ROUTE = ("speed limit 50", "charging point", "flood", "stop", "campsite", "keep right")
FRAMES_PER_SIGN = 20
FPS = 10  # slow enough to leave two cores room for learning and a browser
_UNLABELLED_SIGNS = ("speed limit 50", "stop", "keep right", "give way")


def generate_route_frames() -> Iterator[LabelledImage]:
    """Yield the route's frames. The last ones show the first signs again, so that the video loops."""
    # A chosen scene: in others, the starter loses the green sign for some frames as it passes a tree.
    drive = Drive(ROUTE + ROUTE[:2], ROUTE, seed=2)
    return (drive.render_frame(index * SIGN_SPACING / FRAMES_PER_SIGN) for index in range(FRAMES_PER_SIGN * len(ROUTE)))


def write_drive(path: Path) -> Path:
    with VideoWriter(path, FPS) as writer:
        for frame in generate_route_frames():
            writer.write(frame.read())
    return path


def generate_new_sign_frames(images: int) -> list[LabelledImage]:
    """Return frames of NEW_SIGNS from other drives than the demo's, with known signs left unlabelled."""
    rng = np.random.default_rng(0)
    names = [*NEW_SIGNS, *_UNLABELLED_SIGNS]
    frames = []
    for number in range(images):
        signs = [names[number % 2], str(rng.choice(names))][:: rng.choice((1, -1))]
        frame = Drive(signs, names, seed=100 + number).render_frame(rng.uniform(-2, 3))
        new = frame.labels < len(NEW_SIGNS)
        frames.append(LabelledImage.from_array(frame.read(), frame.xyxy[new], frame.labels[new]))
    return frames


def write_new_signs(path: Path, images: int = 40) -> None:
    write_coco(path, [ClassInfo(name=name) for name in NEW_SIGNS], generate_new_sign_frames(images))
