"""The trained update: prepares a student for `train_phase`, and exports the result."""

import math
import timeit
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch

from rtiod.continual.gallery_examples import embed_examples
from rtiod.continual.idle_cores import use_idle_cores
from rtiod.continual.methods import Method, Mode
from rtiod.continual.options import DEFAULT_STEPS, UpdateOptions
from rtiod.continual.phase_data import PhaseData, sample_frames_by_class
from rtiod.continual.replay.sources import (
    collect_pseudo_labelled_exemplars,
    collect_replay_exemplars,
    compose_exemplar_frames,
)
from rtiod.continual.single_object_images import FrameExpander
from rtiod.continual.student import Student, create_student
from rtiod.continual.thresholds import tune_thresholds
from rtiod.continual.train_phase import PhaseConfig, train_phase
from rtiod.continual.update import Update
from rtiod.continual.validation import split_held_out
from rtiod.data.crop_packing import pack_crops
from rtiod.data.dataset import LabelledImage, group_objects_by_class
from rtiod.models.weights import load_model, serialize_weights
from rtiod.training.loop import Budget
from rtiod.versioning.export import create_verified_export, export_new_network
from rtiod.versioning.probes import build_probe_inputs
from rtiod.versioning.publish import get_network_fields, load_calibration_inputs
from rtiod_runtime.acceptance.comparison import Comparison, compare_on_images
from rtiod_runtime.acceptance.evaluate import format_names
from rtiod_runtime.acceptance.state import ModelState, NetworkRunner
from rtiod_runtime.backends.selection import resolve_backend_config
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.export_cache import ExportCache
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.report import Step
from rtiod_runtime.model_store.update_status import UpdateStatus
from rtiod_runtime.utils.progress import observe_progress

_SCORED_TRAINING_FRAMES = 30
_MIN_NEGATIVES_TO_HOLD_OUT = 21
_MIN_TRAINING_FRACTION = 1 / 3  # of a budget in minutes that is too short for everything else
# The cost of exporting and evaluating: a constant, and a number of single-threaded frames.
_EXPORT_SECONDS, _FIXED_FRAMES, _FRAMES_PER_SCORED_IMAGE = 3.5, 270, 1.5


def update_network(
    directory: ModelDirectory, parent: ModelState, data: PhaseData, options: UpdateOptions, status: UpdateStatus
) -> Update:
    """Train a branch or the whole network, as `options.mode` says, and export it."""
    torch.manual_seed(options.seed)
    rng, is_branch = np.random.default_rng(options.seed), options.mode is Mode.branch
    step: Step = "branch" if is_branch else "full"
    frames = FrameExpander(parent)(data.frames)
    # The frames of a partial set show one object many times, so none of them is a fair test.
    training, held_out = (frames, []) if data.is_partial else split_held_out(frames, rng)
    held_out_negatives = data.negatives[3::4] if len(data.negatives) >= _MIN_NEGATIVES_TO_HOLD_OUT else []
    labels = _select_trained_labels(data, is_branch)
    excluded = set(parent.object_detector.labels) - labels
    student = create_student(load_model(parent.version), data.classes, labels, branch=is_branch, excluded=excluded)
    moved_labels = set() if is_branch else _find_moved_labels(parent, student, data)

    exemplars, warnings = list(data.memory.negatives), list[str]()
    if Method.replay in options.methods:
        exemplars += collect_replay_exemplars(data.memory, training or data.negatives, rng)
        exemplars += collect_pseudo_labelled_exemplars(directory, parent, training, warnings)
    # A class that trains only because of its false alarms has nothing but its replay crops.
    crops = [crop for crop in data.memory.replay if crop.labels[0] in labels - data.labels]
    images = training + [image for image in data.negatives if image not in held_out_negatives]
    images = [image.with_background_counted() for image in images] + compose_exemplar_frames(parent, crops, rng)
    budget = _compute_budget(parent, options, len(held_out + held_out_negatives))
    config = PhaseConfig(parent.manifest.preprocessing, options.methods, budget, options.seed, options.clock)
    status.stage = "training"
    with use_idle_cores(), observe_progress(status.set_training_progress):
        step_count = train_phase(student, images, exemplars, config)

    status.stage = "exporting"
    trained = _export_student(directory, parent, student, training or data.negatives, is_branch)
    embeddings = None
    if student.model.embedder and not is_branch:  # only the proposer trained, so the gallery names the classes
        crops = [crop for crop in data.memory.replay if crop.labels[0] in moved_labels]
        canvases = [each.with_background_ignored() for each in pack_crops(crops, parent.manifest.preprocessing)]
        embeddings = embed_examples(trained, training + canvases, labels | moved_labels, data.memory, np.zeros(0))

    def record_classes(classes: Sequence[ClassInfo]) -> ModelState:
        if trained.manifest.embedding_id != parent.manifest.embedding_id:
            return trained.with_log(parent.log.rebase(trained.with_classes(classes).manifest, None))
        return trained.with_log(parent.log.record_update(classes, embeddings, source=data.source))

    draft = record_classes(student.classes)
    comparisons = list(_compare_taught_classes(parent, draft, training, held_out, step))
    if negatives := held_out_negatives or data.negatives:
        comparisons.append(
            compare_on_images("negatives", negatives, parent, draft, labels, is_negative_set=True, step=step)
        )
    tuned_labels = [label for label in labels if label >= len(parent.classes) or draft.classes[label].is_user_defined]
    classes, comparisons = tune_thresholds(draft.classes, tuned_labels, comparisons)
    state = record_classes(classes)
    details = {"methods": [method.value for method in Method if method in options.methods], "steps": step_count}
    return Update(state, comparisons, frames, [*warnings, *_list_warnings(parent, state)], details)  # type: ignore[arg-type]


def _select_trained_labels(data: PhaseData, is_branch: bool) -> set[int]:
    """A branch also retrains those of its own classes that the negatives count against."""
    replayed = data.absent_labels.intersection(group_objects_by_class(data.memory.replay))
    if labels := data.labels | {label for label in replayed if is_branch and data.classes[label].taught}:
        return labels
    raise RtiodError("--mode branch and --mode full need labelled objects; negatives alone take the default mode")


def _find_moved_labels(parent: ModelState, student: Student, data: PhaseData) -> set[int]:
    """Return the classes that depend on the old backbone's features, and must be learned again from replay."""
    labels = {
        label
        for label, info in enumerate(parent.classes)
        if label in student.outputs
        if info.taught or (info.output is None and not student.model.embedder)
    }
    if lost := labels - group_objects_by_class(data.memory.replay + data.frames).keys():
        name = parent.classes[min(lost)].name
        raise RtiodError(f"a full update would lose {name}, which has no replay crops; add examples of it")
    return labels


def _compute_budget(parent: ModelState, options: UpdateOptions, scored_image_count: int) -> Budget:
    """A budget in minutes is reduced by the estimated time for exporting and evaluating."""
    if not options.seconds:
        return Budget(math.inf, options.steps or DEFAULT_STEPS[options.mode])
    blank, detector = np.zeros((64, 64, 3), np.uint8), parent.network.detector
    frame_seconds = min(timeit.repeat(lambda: detector.compute_queries(blank), number=1, repeat=3))
    overhead = _EXPORT_SECONDS + frame_seconds * (_FIXED_FRAMES + _FRAMES_PER_SCORED_IMAGE * scored_image_count)
    return Budget(max(options.seconds - options.clock() - overhead, _MIN_TRAINING_FRACTION * options.seconds))


def _export_student(
    directory: ModelDirectory, parent: ModelState, student: Student, frames: Sequence[LabelledImage], is_branch: bool
) -> ModelState:
    old, model, weights = parent.manifest, student.model, serialize_weights(student.model)
    embedder_sha256 = (old.embedder_sha256 or old.weights_sha256) if is_branch or model.embedder else None
    # These parts serve objects that `frames` may lack, so their INT8 ranges may only widen.
    widened = {
        name: span for name, span in old.int8_ranges.items() if name.startswith(("general.", "embedder.", "branch."))
    }
    # An unchanged base keeps its precision and its ranges, and with them its exact outputs.
    fixed = {name: span for name, span in old.int8_ranges.items() if name.startswith(("backbone", "base", "embedder"))}
    fields = {"classes": student.classes, "embedder_sha256": embedder_sha256, "int8_ranges": widened}
    manifest = old.model_copy(update=get_network_fields(model, weights) | fields | {"precision_note": None})
    is_quantized = old.int8_ranges or old.precision_note or not is_branch
    inputs = load_calibration_inputs(frames, old.preprocessing) if is_quantized else []
    probes = build_probe_inputs(parent.version.path, old.preprocessing)
    manifest = export_new_network(directory, model, manifest, inputs, probes, fixed if is_branch else {})
    if not (cache := ExportCache(directory, resolve_backend_config(manifest, "cpu"))).find(manifest):
        create_verified_export(model, manifest, cache, probes)
    return replace(
        parent, manifest=manifest, network=NetworkRunner(replace(parent.version, manifest=manifest)), weights=weights
    )


def _compare_taught_classes(
    parent: ModelState, update: ModelState, training: list[LabelledImage], held_out: list[LabelledImage], step: Step
) -> Iterator[Comparison]:
    """A class without held-out images is scored on training images."""
    held_out_labels = set(group_objects_by_class(held_out))
    other_labels = group_objects_by_class(training).keys() - held_out_labels
    for name, images, labels in (
        ("held-out images", held_out, held_out_labels),
        ("training images", sample_frames_by_class(training, other_labels, _SCORED_TRAINING_FRAMES), other_labels),
    ):
        if labels:
            yield compare_on_images(
                name, images, parent, update, labels, taught_labels=labels, step=step, is_held_out=images is held_out
            )


def _list_warnings(parent: ModelState, update: ModelState) -> Iterator[str]:
    if update.manifest.precision_note:
        yield update.manifest.precision_note
    has_new_embeddings = update.manifest.embedding_id != parent.manifest.embedding_id
    pairs = zip(parent.classes, update.classes, strict=False)
    if names := [
        old.name
        for old, new in pairs
        if old.threshold and not old.auto_threshold and (new.taught or has_new_embeddings)
    ]:
        yield f"{format_names(names)} trained again under old thresholds; run `rtiod calib thresholds`."
