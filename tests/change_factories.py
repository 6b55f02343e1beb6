"""Small synthetic change logs, for tests of replicated state."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rtiod import learn
from rtiod.data.dataset import LabelledImage
from rtiod.data.formats import read_labels
from rtiod_runtime.acceptance.commit import commit_update
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.model_store.change_log import ChangeLog
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin
from rtiod_runtime.model_store.learned_state import BaseState
from rtiod_runtime.model_store.manifest import ClassInfo, Provenance
from teaching import write_sign

EMBEDDING_WIDTH = 128


def create_vectors(sign: int, image: int, count: int = 2) -> np.ndarray:
    """Return unit vectors [count, D]. Two images of one `sign` have a cosine near 0.95, and two signs near 0."""
    centre = np.random.default_rng(sign).normal(size=EMBEDDING_WIDTH)
    vectors = centre + 0.23 * np.random.default_rng([sign, image]).normal(size=(count, EMBEDDING_WIDTH))
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def create_empty_log() -> ChangeLog:
    classes = [ClassInfo(name="stop", meaning="regulatory--stop"), ClassInfo(name="snow", meaning="warning--snow")]
    drawings = np.concatenate([create_vectors(sign, 0, 1) for sign in (1001, 1002)])
    catalogue = Embeddings.from_vectors(drawings, ["regulatory--stop", "warning--snow"], Origin.catalogue, [1, 2])
    return ChangeLog(BaseState("base", classes, catalogue, {}))


def record_examples(log: ChangeLog, name: str, sign: int, image: int = 1, threshold: float | None = None) -> ChangeLog:
    """Teach two examples of `sign` as the class `name`, or as negatives if `name` is BACKGROUND."""
    classes = list(log.state.classes)
    if name != BACKGROUND and name not in get_class_names(log):
        classes.append(ClassInfo(name=name))
    for index, info in enumerate(classes):
        if info.name == name:
            tuned = {"threshold": threshold, "auto_threshold": True} if threshold else {}
            classes[index] = info.model_copy(update={"boxes": info.boxes + 2, **tuned})
    return log.record_update(
        classes, Embeddings.from_vectors(create_vectors(sign, image), name, Origin.taught, 100 * sign + image)
    )


def get_class_names(log: ChangeLog) -> list[str]:
    return [info.name for info in log.state.classes]


def get_class_id(log: ChangeLog, name: str) -> str:
    return next(info.id for info in log.state.classes if info.name == name)


def commit_examples(model_path: Path, name: str, vectors: np.ndarray) -> str:
    """Teach `vectors` as the class `name` or as BACKGROUND, without the acceptance test. Return the change's id."""
    directory = ModelDirectory(model_path)
    with directory.lock_for_writing():
        parent = ModelState.load(directory)
        new_classes = [ClassInfo(name=name)] if name and name not in parent.manifest.class_names else []
        embeddings = Embeddings.from_vectors(vectors, name, Origin.taught, np.arange(1, len(vectors) + 1))
        log = parent.log.record_update([*parent.classes, *new_classes], embeddings)
        commit_update(directory, parent.with_log(log), None, Provenance(action="learn", source="test"))
    return log.list_changes()[-1].id


def teach_label_against_check_set(author_path: Path, receiver_path: Path, name: str) -> str:
    """Make stop signs the receiver's --check set, and teach them to the author as `name`. Return the change's id."""
    labels_path = write_sign(receiver_path.with_name("check") / "labels.json", "stop", images=2)
    learn(model=receiver_path, check=labels_path)
    images = read_labels(labels_path).images
    return commit_examples(author_path, name, compute_box_embeddings(author_path, images))


def compute_box_embeddings(model_path: Path, images: Sequence[LabelledImage]) -> np.ndarray:
    """Return the embedding [len(images), D] of the best query on each image's first box."""
    vectors = []
    for observation in ModelState.load(ModelDirectory(model_path)).network.observe(images):
        queries = observation.queries
        vectors.append(queries.embeddings[compute_pairwise_iou(observation.image.xyxy[:1], queries.boxes).argmax()])
    return np.array(vectors)
