"""Helpers for the tests of learning."""

import numpy as np

from rtiod import Detector
from rtiod.data.coco_writer import write_coco
from rtiod.data.synthetic.drive import Drive
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.acceptance.matching import Matches
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import ClassInfo


def render_signs(signs, seed=7, distance=1.0):
    return Drive(signs, signs, seed).render_frame(distance)


def detect_names(model, signs):
    """Return the sorted class names that `model` reports in a frame that no test trains on."""
    return sorted(set(Detector(model)(render_signs(signs).read()).names))


def write_sign(path, sign, name=None, images=5):
    """Write labels of one rendered sign, under the class `name`."""
    write_coco(path, [ClassInfo(name=name or sign)], [render_signs([sign], 20 + n, n % 5 / 2) for n in range(images)])
    return path


def read_replay_names(model):
    version = ModelDirectory(model).read_version()
    return {version.manifest.class_names[image.labels[0]] for image in ReplayMemory.read(version).replay}


def build_matches(*runs):
    """Each run is a count, the true class, the predicted class and its score. Each row has its own image."""
    labels, predictions, scores = np.array([row for count, *row in runs for _ in range(count)]).reshape(-1, 3).T
    count = len(scores)
    return Matches(
        labels.astype(int), predictions.astype(int), scores, np.full(count, 0.5), np.arange(count), np.zeros((count, 4))
    )
