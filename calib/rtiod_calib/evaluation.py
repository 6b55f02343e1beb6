"""COCO average precision of a detector on labelled images."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import numpy as np
from faster_coco_eval import COCO, COCOeval_faster

from rtiod.data.coco_writer import convert_to_coco
from rtiod.data.dataset import Dataset
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.manifest import normalize_class_name
from rtiod_runtime.outputs.coco import convert_xyxy_to_xywh
from rtiod_runtime.utils.progress import show_progress


@dataclass(frozen=True)
class ClassScore:
    boxes: int
    ap: float
    ap50: float


@dataclass(frozen=True)
class Evaluation:
    """AP is in points, 0 to 100, and averages over every class that has a box in the data."""

    ap: float
    ap50: float
    ap75: float
    images: int
    per_class: dict[str, ClassScore]
    unknown_classes: list[str]  # in the data but not in the model; they score 0


def evaluate(detector: VersionDetector, dataset: Dataset) -> Evaluation:
    """Return the detector's AP on `dataset`. Classes are matched by name."""
    return replace(
        evaluate_detections(dataset, detect_all(detector, dataset)),
        unknown_classes=_list_unknown_classes(detector, dataset),
    )


def detect_all(detector: VersionDetector, dataset: Dataset) -> list[Detections]:
    """Return the candidates of every image, whatever their scores."""
    dataset.require_objects()
    if len(_list_unknown_classes(detector, dataset)) == len(dataset.classes):
        raise RtiodError(f"the model has no class of {dataset.path}; check --model, or teach them with `rtiod learn`")
    detections = []
    # A second thread decodes while the first detects.
    with show_progress("Scoring", len(dataset.images)) as update_progress, ThreadPoolExecutor(2) as pool:
        for candidates in pool.map(lambda image: detector.detect_candidates(image.read()), dataset.images):
            detections.append(candidates)
            update_progress(len(detections), "")
    return detections


def _list_unknown_classes(detector: VersionDetector, dataset: Dataset) -> list[str]:
    known = set(map(normalize_class_name, detector.classes))
    return [info.name for info in dataset.classes if normalize_class_name(info.name) not in known]


def evaluate_detections(dataset: Dataset, detections: Sequence[Detections]) -> Evaluation:
    category_ids = {normalize_class_name(info.name): index for index, info in enumerate(dataset.classes)}
    results = []
    for image_id, each in enumerate(detections):
        for box, name, confidence in zip(
            convert_xyxy_to_xywh(each.xyxy), each.names, each.scores.tolist(), strict=True
        ):
            if (label := category_ids.get(normalize_class_name(name))) is not None:
                results.append({"image_id": image_id, "category_id": label, "bbox": box, "score": confidence})

    # [IoU threshold, class], averaged over recall, for all sizes and 100 detections per image.
    precision = np.zeros((10, len(category_ids)))
    if results:
        ground_truth = COCO(
            convert_to_coco(dataset.classes, dataset.images, (image.path.name for image in dataset.images))
        )
        evaluator = COCOeval_faster(ground_truth, ground_truth.loadRes(results), "bbox", print_function=lambda *_: None)
        evaluator.evaluate()
        evaluator.accumulate()
        precision = 100 * evaluator.eval["precision"][..., 0, -1].mean(1)
    counts = dataset.count_boxes()
    labels_with_boxes = np.flatnonzero(counts)
    per_class = {
        dataset.classes[index].name: ClassScore(counts[index], precision[:, index].mean(), precision[0, index])
        for index in labels_with_boxes
    }
    ap_by_iou = precision[:, labels_with_boxes].mean(1)
    return Evaluation(ap_by_iou.mean(), ap_by_iou[0], ap_by_iou[5], len(detections), per_class, [])
