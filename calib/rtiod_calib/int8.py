"""`rtiod calib int8`: new ranges, with as few layers left in float as the accuracy allows."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rtiod.data.dataset import Dataset, LabelledImage, sample_evenly
from rtiod.models.weights import load_model
from rtiod.versioning.export import create_verified_export
from rtiod.versioning.replay_memory import build_replay_canvases
from rtiod.versioning.verification import ExportMismatchError
from rtiod_calib.evaluation import evaluate_detections
from rtiod_calib.storage import store_calibration
from rtiod_export.onnx_graph import export_onnx_graph
from rtiod_export.precision.int8 import exclude_layers, measure_ranges, rank_layers_by_noise
from rtiod_runtime import DEFAULT_THRESHOLD
from rtiod_runtime.backends.factory import open_export
from rtiod_runtime.backends.selection import resolve_backend_config
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.detector import compute_frame_queries
from rtiod_runtime.inference.postprocess import Postprocessor
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.export_cache import ExportCache
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.sources.files import sample_frames
from rtiod_runtime.utils.backend_config import Precision
from rtiod_runtime.utils.progress import console, show_progress

MAX_AP_LOSS = 1.0  # AP points
_RANGE_FRAME_COUNT = 16
_MAX_LABELLED_IMAGES = 200
_MAX_UNLABELLED_IMAGES = 64  # all are decoded in memory
_MIN_BOX_COUNT = 10
_FLOAT_FRACTIONS = (0, 0.1, 0.25, 0.5)  # of the layers; beyond half, INT8 gains little speed


class Int8Result(NamedTuple):
    version: Version
    metric: str
    fp32: float
    int8: float


def calibrate_int8(directory: ModelDirectory, labelled: Dataset | None, frames: Path | None) -> Int8Result:
    """Calibrate on labelled images, or else unlabelled `frames`, or else the replay images."""
    parent = directory.read_version()
    manifest, model = parent.manifest, load_model(parent)
    dataset, has_labels = _load_dataset(parent, labelled, frames)
    postprocessor = Postprocessor.from_version(parent)

    def detect_images(candidate: Manifest, precision: Precision) -> list[Detections]:
        config = resolve_backend_config(candidate, "cpu", precision)
        graph = export_onnx_graph(model, candidate, config).SerializeToString()
        backend = open_export(graph, config, manifest)
        detections: list[Detections] = []
        with show_progress(f"Scoring {precision}", len(dataset.images)) as update_progress:
            for image in dataset.images:
                detections.append(
                    postprocessor.decode_queries(compute_frame_queries(image.read(), backend, manifest.preprocessing))
                )
                update_progress(len(detections), "")
        return detections

    if has_labels:  # the general network's classes would score 0 in both precisions, and dilute the loss
        query_labels = np.flatnonzero(postprocessor.uses_queries)
        images = [image.select_boxes(np.isin(image.labels, query_labels) | image.crowd) for image in dataset.images]
        dataset = replace(dataset, images=images)
    fp32_detections = detect_images(manifest, "fp32")
    if not has_labels:
        dataset = replace(dataset, images=list(map(_add_pseudo_labels, dataset.images, fp32_detections)))
    if sum(dataset.count_boxes()[: len(manifest.classes)]) < _MIN_BOX_COUNT:
        raise RtiodError(
            f"{dataset.path} shows under {_MIN_BOX_COUNT} of the model's objects, too few to evaluate INT8; add frames"
        )
    metric = "AP" if has_labels else "AP50 against FP32's own detections"

    def measure_accuracy(detections: Sequence[Detections]) -> float:
        evaluation = evaluate_detections(dataset, detections)
        # FP32's boxes are not ground truth, so a difference of a pixel is not an error.
        return evaluation.ap if has_labels else evaluation.ap50

    inputs = [
        manifest.preprocessing.prepare_input(image.read())
        for image in sample_evenly(dataset.images, _RANGE_FRAME_COUNT)
    ]
    ranges, fp32_accuracy, best_accuracy = measure_ranges(model, inputs), measure_accuracy(fp32_detections), 0.0
    layers_by_noise = rank_layers_by_noise(model, ranges, inputs[:2])
    for fraction in _FLOAT_FRACTIONS:
        float_layers = tuple(sorted(layers_by_noise[: round(fraction * len(layers_by_noise))]))
        # A saved choice of FP32 would keep the new ranges from being used.
        serving = manifest.serving if manifest.serving and manifest.serving.on_gpu else None
        changes = {
            "int8_ranges": exclude_layers(ranges, float_layers),
            "float_layers": float_layers,
            "serving": serving,
        }
        candidate = manifest.model_copy(update=changes | {"precision_note": None})
        best_accuracy = max(best_accuracy, int8_accuracy := measure_accuracy(detect_images(candidate, "int8")))
        console.print(
            f"With {len(float_layers)} of {len(layers_by_noise)} layers in float: "
            f"{int8_accuracy:.1f} against {fp32_accuracy:.1f}."
        )
        if fp32_accuracy - int8_accuracy <= MAX_AP_LOSS:
            try:
                create_verified_export(
                    model, candidate, ExportCache(directory, resolve_backend_config(candidate, "cpu")), inputs[:6]
                )
            except ExportMismatchError as mismatch:
                console.print(f"But it matches only {mismatch.agreement:.0%} of torch's detections.")
                continue
            return Int8Result(
                store_calibration(directory, parent, candidate, "int8"), metric, fp32_accuracy, int8_accuracy
            )
    raise RtiodError(
        f"on {dataset.path}, INT8 reaches at best {best_accuracy:.1f} {metric} where FP32 has {fp32_accuracy:.1f}, "
        "so nothing was changed; give more frames, or serve with --precision fp32"
    )


def _load_dataset(version: Version, labelled: Dataset | None, frames: Path | None) -> tuple[Dataset, bool]:
    manifest = version.manifest
    if labelled:
        dataset = labelled.reindex_after(manifest.classes).downscale_for(manifest.preprocessing)
        return replace(dataset, images=sample_evenly(dataset.images, _MAX_LABELLED_IMAGES)), True
    if frames:
        inputs = map(manifest.preprocessing.prepare_input, sample_frames(frames, _MAX_UNLABELLED_IMAGES))
        return Dataset(frames, manifest.classes, [LabelledImage.from_array(each, [], []) for each in inputs]), False
    if not (images := build_replay_canvases(version, _MAX_UNLABELLED_IMAGES)):
        raise RtiodError(f"{version.path} has no replay images; give your own frames as --data or --images")
    return Dataset(version.path, manifest.classes, images), True


def _add_pseudo_labels(image: LabelledImage, detections: Detections) -> LabelledImage:
    """Detections near the threshold could fall on either side of it, so they become crowd regions."""
    detections = detections[detections.scores >= DEFAULT_THRESHOLD / 2]
    return image.with_boxes(detections.xyxy, detections.class_ids, np.array(detections.scores < DEFAULT_THRESHOLD))
