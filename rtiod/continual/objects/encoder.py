"""Turns labelled images into payloads for classes of the general network."""

from collections import defaultdict
from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np

from rtiod.continual.objects.budget import INSTANT_BUDGET, FitBudget
from rtiod.continual.objects.fitting import fit_payload, select_samples
from rtiod.continual.objects.sampling import TokenPool, View, add_views, assign_tokens
from rtiod.continual.objects.views import ViewPlan, plan_views, plan_zooms, render_view
from rtiod.data.dataset import LabelledImage, group_objects_by_class
from rtiod_runtime.inference.arrays import single_threaded_blas
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.inference.general_network import get_general_network, select_input_size
from rtiod_runtime.inference.object_detector import ObjectDetector, propose_objects
from rtiod_runtime.inference.object_payload import ObjectPayload
from rtiod_runtime.inference.tiling import plan_tiles
from rtiod_runtime.inference.token_samples import compute_descriptors, load_background_bank
from rtiod_runtime.model_store.coco_classes import COCO_CLASSES
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.cpu import MAX_WORKERS, count_usable_cores
from rtiod_runtime.utils.progress import console, show_progress

_IMAGES_PER_CHUNK = 32  # bounds the features in memory
_CLASS_NEGATIVES, _TOTAL_NEGATIVES = 40_000, 200_000  # negative tokens of one class, and of all classes together
_MIN_ALARM_SCORE, _MIN_ALARM_IOU = 0.25, 0.4
_MAX_ALARMS, _MAX_ALARM_SAMPLES = 128, 200
_MIN_OBJECT_AREA_FRACTION, _MIN_OBJECTNESS = 0.1, 0.2  # for a proposal to be the object of a single-object image


class ObjectEncoder:
    """Runs the general network on labelled images, one image for each core. The network opens on first use."""

    def __init__(self, config: BackendConfig) -> None:
        self._network = get_general_network(config, 1)
        self._worker_count = min(count_usable_cores(), MAX_WORKERS)

    @single_threaded_blas
    def extract_payloads(
        self,
        images: Sequence[LabelledImage],
        labels: Collection[int],
        classes: Sequence[ClassInfo] = (),
        budget: FitBudget = INSTANT_BUDGET,
    ) -> dict[int, bytes]:
        """Return a payload for each of `labels` that has a box in `images`. Labels index `classes`.

        Boxes of other labels and unlabelled areas are negatives. Crowd regions are too, unless they resemble the class.
        """
        objects = {label: each for label, each in group_objects_by_class(images).items() if label in labels}
        if not objects:
            return {}
        plans = plan_views(images, objects, budget.is_augmented)
        class_negatives = min(_CLASS_NEGATIVES, _TOTAL_NEGATIVES // len(objects))
        negatives_per_view = class_negatives / sum(len(plan.view_indices) for plan in plans)
        pools = [TokenPool(label) for label in objects]

        def fit_pool(pool: TokenPool) -> bytes:
            meaning = classes[pool.label].meaning if classes else None
            coco_row = COCO_CLASSES.index(meaning) if meaning in COCO_CLASSES else None
            return fit_payload(pool, len(objects[pool.label]), coco_row, budget.step_count).to_bytes()

        with ThreadPoolExecutor(self._worker_count) as executor, show_progress("Embedding", len(plans)) as show:
            for start in range(0, len(plans), _IMAGES_PER_CHUNK):
                if budget.clock() > budget.deadline and all(pool.positives for pool in pools):
                    console.print(f"Learning from {start} of {len(plans)} views; a larger budget takes more.")
                    break
                rendered = executor.map(self._render_views, plans[start : start + _IMAGES_PER_CHUNK])
                views = list(executor.map(self._encode_view, chain.from_iterable(rendered)))
                add_views(pools, views, negatives_per_view, executor)
                show(min(start + _IMAGES_PER_CHUNK, len(plans)), "")
            pools = [pool for pool in pools if pool.positives]
            return dict(zip((pool.label for pool in pools), executor.map(fit_pool, pools), strict=True))

    @single_threaded_blas
    def extract_false_alarms(self, images: Sequence[LabelledImage], detector: ObjectDetector) -> dict[int, bytes]:
        """Return a payload for each class that `detector` reports in `images`: on their boxes, if they have any."""
        descriptors, inputs = defaultdict[int, list[np.ndarray]](list), defaultdict[int, list[np.ndarray]](list)
        with ThreadPoolExecutor(self._worker_count) as executor:
            alarms = executor.map(partial(self._find_alarms, detector), images if detector else ())
            for label, descriptor, token_inputs in chain.from_iterable(alarms):
                descriptors[label].append(descriptor)
                inputs[label].append(token_inputs)
        payloads = {}
        for label, rows in descriptors.items():
            tokens = np.concatenate(inputs[label])
            samples = select_samples(tokens, np.ones(len(tokens)), _MAX_ALARM_SAMPLES)[1]
            payloads[label] = ObjectPayload(samples, false_alarms=_select_diverse(np.array(rows))).to_bytes()
        return payloads

    def _render_views(self, plan: ViewPlan) -> list[LabelledImage]:
        image, pixels = plan.image, plan.image.read()
        if image.is_single_object and image.alpha is None:
            image = replace(image, xyxy=self._locate_object(pixels), labels=image.labels[:1], crowd=image.crowd[:1])
        zooms = plan_zooms(image)
        return [render_view(image, pixels, zooms[index], index) for index in plan.view_indices]

    def _encode_view(self, image: LabelledImage) -> View:
        features = self._network.compute_features(image.read())
        return View(features, features.map_to_input(image.xyxy), image.labels, image.crowd)

    def _locate_object(self, pixels: np.ndarray) -> np.ndarray:
        """Return the box [1, 4] of the dominant object in `pixels`, or else that of the whole image."""
        whole = np.array([(0, 0, *pixels.shape[1::-1])], np.float32)
        xyxy, objectness = propose_objects(self._network.compute_features(pixels))
        fractions = compute_pairwise_iou(whole, xyxy)[0]
        merits = (
            objectness * np.sqrt(fractions) * (fractions > _MIN_OBJECT_AREA_FRACTION) * (objectness > _MIN_OBJECTNESS)
        )
        return xyxy[[merits.argmax()]] if merits.any() else whole

    def _find_alarms(self, detector: ObjectDetector, image: LabelledImage) -> list[tuple[int, np.ndarray, np.ndarray]]:
        """Return the label, the descriptor [D] and the tokens' inputs [N, INPUT_WIDTH] of each false alarm."""
        pixels, marked, alarms = image.read(), image.xyxy[~image.crowd], []
        size = pixels.shape[1], pixels.shape[0]
        for tile in plan_tiles(*size, *select_input_size(*size)):
            features = self._network.compute_features(tile.crop(pixels))
            boxes, scores, labels = detector.decode_features(features)
            iou = compute_pairwise_iou(boxes + np.tile(tile[:2], 2), marked)
            is_alarm = (scores > _MIN_ALARM_SCORE) & ((iou > _MIN_ALARM_IOU).any(1) | (len(marked) == 0))
            xyxy = features.map_to_input(boxes[is_alarm])
            box_indices, indices = assign_tokens(features, xyxy)
            inputs, descriptors = (
                load_background_bank().build_inputs(*features.select_tokens(indices)),
                compute_descriptors(features, xyxy),
            )
            for index, label in enumerate(labels[is_alarm].tolist()):
                alarms.append((label, descriptors[index], inputs[box_indices == index]))
        return alarms


def _select_diverse(descriptors: np.ndarray) -> np.ndarray:
    """Return at most `_MAX_ALARMS` of the unit vectors `descriptors`, by farthest-point sampling."""
    selected, cosines = [0], descriptors @ descriptors[0]
    while len(selected) < min(_MAX_ALARMS, len(descriptors)):
        selected.append(int(cosines.argmin()))
        cosines = np.maximum(cosines, descriptors @ descriptors[selected[-1]])
    return descriptors[selected]
