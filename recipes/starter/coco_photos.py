"""COCO's photos as backgrounds, real signs and hard negatives.

The stop signs' boxes are COCO's. All other boxes are model-labelled, by the starter that is being fine-tuned.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from recipes.starter.extra_signs import SIGN, UNSURE, BoxRow
from rtiod.data.dataset import LabelledImage
from rtiod_runtime.inference.detections import compute_centre_containment, compute_pairwise_iou
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.coco_classes import COCO_CLASSES
from rtiod_runtime.model_store.embeddings import BACKGROUND
from rtiod_runtime.utils.images import read_image

STOP_MEANING = "regulatory--stop"
_STREET_PHOTO_COUNT, _OTHER_PHOTO_COUNT = 2200, 2000
_VALIDATION_MODULUS = 4  # an image whose id is a multiple of this is never trained on
_LAMP_CLASSES = ("car", "bus", "truck", "motorcycle", "traffic light")
_STREET_CLASSES = (*_LAMP_CLASSES, "stop sign", "bicycle", "train", "fire hydrant", "parking meter")
_PHOTO_SIZE = (320, 240)
_LABELLING_SCALE = 1.6  # the proposer must see the small signs that training upscales
_CELL_CORNERS = ((0, 0), (640, 0), (0, 384), (640, 384))  # four photos share one 1280x768 input
_MIN_SIGN_SIDE, _MIN_LEGIBLE_SIDE = 8, 14  # pixels
_MIN_OBJECTNESS, _SIGN_OBJECTNESS = 0.2, 0.6
_SIGN_COSINE, _MEANING_COSINE = 0.8, 0.88


class CocoPhoto(NamedTuple):
    image: LabelledImage  # without boxes
    stop_signs: np.ndarray  # [N, 4] xyxy
    lamp_regions: np.ndarray  # [M, 4] xyxy of vehicles and traffic lights


def read_coco_photos(labels_path: Path, image_directory: Path) -> list[CocoPhoto]:
    """Return all training photos with a stop sign, a sample with vehicles, and a sample that shows no street."""
    coco, rng = dict(np.load(labels_path)), np.random.default_rng(0)
    is_stop, has_lamps, is_street = (
        np.isin(coco["class_ids"], [COCO_CLASSES.index(name) for name in names])
        for names in (("stop sign",), _LAMP_CLASSES, _STREET_CLASSES)
    )
    training_rows = np.flatnonzero(coco["image_ids"] % _VALIDATION_MODULUS)
    stop_rows, lamp_rows, street_rows = (
        np.intersect1d(training_rows, coco["image_indices"][mask]) for mask in (is_stop, has_lamps, is_street)
    )
    rows = (
        *stop_rows,
        *rng.choice(np.setdiff1d(lamp_rows, stop_rows), _STREET_PHOTO_COUNT, replace=False),
        *rng.choice(np.setdiff1d(training_rows, street_rows), _OTHER_PHOTO_COUNT, replace=False),
    )
    photos = []
    for row in rows:
        path = image_directory / f"{coco['image_ids'][row]:012d}.jpg"
        # The files are stretched to a square.
        size = (coco["sizes"][row] * (_PHOTO_SIZE / coco["sizes"][row]).min()).astype(int)
        pixels = cv2.resize(read_image(path), size.tolist(), interpolation=cv2.INTER_CUBIC)
        indices = np.flatnonzero(coco["image_indices"] == row)
        xyxy = coco["xyxy"][indices] / 65535 * np.tile(size, 2)
        image = replace(LabelledImage.from_array(pixels, [], []), path=path)
        photos.append(CocoPhoto(image, xyxy[is_stop[indices]], xyxy[has_lamps[indices]]))
    return photos


def label_coco_photos(photos: list[CocoPhoto], detector: VersionDetector) -> Iterator[BoxRow]:
    """Yield the boxes of the photos that show a street."""
    streets = [photo for photo in photos if len(photo.stop_signs) or len(photo.lamp_regions)]
    for photo, proposals in zip(streets, _propose_signs(streets, detector), strict=True):
        yield from ((photo.image, box, label) for box, label in _label_photo(photo, *proposals))


def _propose_signs(photos: list[CocoPhoto], detector: VersionDetector) -> Iterator[tuple[np.ndarray, ...]]:
    """Yield each photo's proposals: boxes, objectness, the cosine to the nearest sign, and that sign's meaning."""
    assert detector.postprocessor.gallery_classifier
    gallery = detector.postprocessor.gallery_classifier.embeddings
    signs = gallery[gallery.names != BACKGROUND]
    for start in range(0, len(photos), len(_CELL_CORNERS)):
        canvas = np.zeros((768, 1280, 3), np.uint8)
        cells = list(zip(_CELL_CORNERS, photos[start:], strict=False))
        for (left, top), photo in cells:
            pixels = cv2.resize(photo.image.read(), None, fx=_LABELLING_SCALE, fy=_LABELLING_SCALE)
            canvas[top : top + pixels.shape[0], left : left + pixels.shape[1]] = pixels
        boxes, scores, embeddings = detector.compute_queries(canvas)
        cosines = embeddings @ signs.vectors.T
        for corner, photo in cells:
            xyxy = (boxes - np.tile(corner, 2)) / _LABELLING_SCALE
            is_inside = compute_centre_containment(xyxy, np.array([(0, 0, photo.image.width, photo.image.height)]))
            mask = is_inside[:, 0] & (scores[:, 0] > _MIN_OBJECTNESS)
            yield xyxy[mask], scores[mask, 0], cosines[mask].max(1), signs.names[cosines[mask].argmax(1)]


def _label_photo(
    photo: CocoPhoto, xyxy: np.ndarray, objectness: np.ndarray, cosines: np.ndarray, meanings: np.ndarray
) -> list[tuple[np.ndarray, str]]:
    hue, saturation, value = cv2.split(cv2.cvtColor(photo.image.read(), cv2.COLOR_BGR2HSV))
    is_red = ((hue < 12) | (hue > 165)) & (saturation > 90) & (value > 40)
    boxes = []
    # COCO's "stop sign" includes the backs of signs, and other signs.
    for box, iou in zip(photo.stop_signs, compute_pairwise_iou(photo.stop_signs, xyxy), strict=True):
        left, top, right, bottom = box.astype(int)
        side = min(right - left, bottom - top)
        is_face = side >= _MIN_SIGN_SIDE and is_red[top:bottom, left:right].mean() > 0.3
        is_other = ((iou > 0.5) & (cosines > 0.7) & (meanings != STOP_MEANING)).any()
        boxes.append((box, UNSURE if not is_face else SIGN if is_other or side < _MIN_LEGIBLE_SIDE else STOP_MEANING))
    for index in np.argsort(-objectness):
        if _overlaps_any(box := xyxy[index], boxes):
            continue
        if cosines[index] > _SIGN_COSINE and objectness[index] > _SIGN_OBJECTNESS:
            boxes.append((box, meanings[index] if cosines[index] > _MEANING_COSINE else SIGN))
        else:
            is_lamp = cosines[index] <= _SIGN_COSINE and compute_centre_containment(box[None], photo.lamp_regions).any()
            boxes.append((box, BACKGROUND if is_lamp else UNSURE))
    for left, top, width, height, area in cv2.connectedComponentsWithStats(is_red.astype(np.uint8))[2][1:]:
        box = np.array((left - 1, top - 1, left + width + 1, top + height + 1), float)
        is_lamp = min(width, height) >= 6 and max(width, height) < 45 and area > 0.45 * width * height
        is_lamp = is_lamp and compute_centre_containment(box[None], photo.lamp_regions).any()
        if is_lamp and not _overlaps_any(box, boxes):
            boxes.append((box, BACKGROUND))
    return boxes


def _overlaps_any(box: np.ndarray, labelled: list[tuple[np.ndarray, str]]) -> bool:
    return bool((compute_pairwise_iou(box[None], np.reshape([other for other, _ in labelled], (-1, 4))) > 0.1).any())
