"""Hard-negative mining. Mosaics are denser in objects than frames are, so a short phase leaves false positives."""

from collections.abc import Iterator, Sequence
from itertools import cycle, islice

import numpy as np

from rtiod.continual.methods.pseudo_labels import IGNORE_SCORE
from rtiod.continual.student import Student
from rtiod.data.dataset import BACKGROUND, LabelledImage, group_objects_by_class
from rtiod.data.mosaic import ObjectPool
from rtiod.training.clock import Clock
from rtiod.training.loop import Budget
from rtiod.training.prediction import predict_queries
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.model_store.preprocessing import Preprocessing

MINING_PROGRESS = (0.25, 0.55)  # fractions of the budget at which a search runs
_IMAGES_PER_SEARCH = 60
_MAX_TIME_FRACTION = 0.06  # of a budget in seconds, for each search
_MIN_SCORE = 0.25
_MAX_OBJECT_IOU = 0.2
_NEGATIVES_PER_IMAGE = 4


class HardNegatives:
    """The BACKGROUND boxes of `images` and `exemplars`, and the false positives that `mine` finds in `images`."""

    def __init__(self, images: Sequence[LabelledImage], exemplars: Sequence[LabelledImage]) -> None:
        self._queue = cycle(images)
        self._image_count = len(images)
        self._with_negatives = {image: image for image in (*images, *exemplars) if BACKGROUND in image.labels}

    def mine(self, student: Student, preprocessing: Preprocessing, budget: Budget, clock: Clock) -> None:
        """Search the next images for false positives of the taught outputs."""
        deadline = np.inf if budget.steps else clock() + _MAX_TIME_FRACTION * budget.seconds
        count = min(_IMAGES_PER_SEARCH, self._image_count, budget.steps or _IMAGES_PER_SEARCH)
        images = list(islice(self._queue, count))
        for image, queries in zip(images, predict_queries(student.model, images, preprocessing), strict=True):
            objects = np.concatenate((image.xyxy, *_detect_unlabelled_objects(student, image, preprocessing)))
            ious = compute_pairwise_iou(queries.boxes, objects).max(1, initial=0)
            has_area = (queries.boxes[:, 2:] - queries.boxes[:, :2]).min(1) > 1
            scores = queries.scores[:, list(student.taught_outputs)].max(1) * (ious < _MAX_OBJECT_IOU) * has_area
            best = np.argsort(-scores)[:_NEGATIVES_PER_IMAGE]
            self._with_negatives[image] = image.with_negatives(queries.boxes[best[scores[best] >= _MIN_SCORE]])
            if clock() > deadline:
                break

    def create_pool(self) -> ObjectPool:
        """The pool's weight is the mean number of negatives in a searched image, up to 1."""
        images = list(self._with_negatives.values())
        weight = min(1, len(group_objects_by_class(images).get(BACKGROUND, ())) / max(1, len(images)))
        return ObjectPool([image for image in images if BACKGROUND in image.labels], weight, {BACKGROUND})


def _detect_unlabelled_objects(
    student: Student, image: LabelledImage, preprocessing: Preprocessing
) -> Iterator[np.ndarray]:
    """Yield the teacher's xyxy boxes of the classes that `image` does not label, which must not become negatives."""
    if student.teacher is None:
        return
    for head in student.teacher.heads:
        (queries,) = predict_queries(student.teacher.model, [image], preprocessing, head)
        unlabelled = np.isin(np.arange(head.classes), list(student.labelled_outputs), invert=True)
        yield queries.boxes[(queries.scores * unlabelled).max(1) >= IGNORE_SCORE]
