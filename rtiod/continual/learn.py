"""`rtiod learn`: read the data, update the model, evaluate the update, and commit it."""

import os
from collections.abc import Iterable
from pathlib import Path

from rtiod.continual.methods import Mode
from rtiod.continual.objects.budget import FitBudget
from rtiod.continual.options import UpdateOptions, parse_mode_and_methods
from rtiod.continual.phase_data import prepare_phase_data, read_examples, read_negatives
from rtiod.continual.process_priority import lower_process_priority
from rtiod.continual.replay.comparisons import compare_on_replay
from rtiod.continual.replay.exemplars import extend_replay_memory
from rtiod.continual.update_full import update_full
from rtiod.continual.update_gallery import update_gallery
from rtiod.data.coco_writer import convert_to_coco
from rtiod.data.dataset import Dataset, group_objects_by_class
from rtiod.data.formats import read_labels
from rtiod_runtime.acceptance.commit import UpdateRejectedError, commit_update
from rtiod_runtime.acceptance.evaluate import evaluate_changes
from rtiod_runtime.acceptance.regression_sets import store_regression_set
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory, ModelPath
from rtiod_runtime.model_store.manifest import Provenance
from rtiod_runtime.model_store.report import Report
from rtiod_runtime.model_store.retention import read_retention, store_retention
from rtiod_runtime.model_store.stored_labels import StoredLabels
from rtiod_runtime.model_store.update_status import UpdateStatus, publish_update_status
from rtiod_runtime.utils.files import get_display_name
from rtiod_runtime.utils.progress import console, observe_progress

__all__ = ["UpdateRejectedError", "apply_update", "learn"]

_MAX_FOREGROUND_IMAGES = 100  # a gallery update of this size ends too soon to be worth a lower priority

UserPath = str | os.PathLike[str]


def learn(
    new_classes: UserPath | Dataset | None = None,
    model: ModelPath = None,
    mode: str = "quick",
    minutes: float | None = None,
    *,
    negatives: UserPath | Dataset | None = None,
    check: UserPath | None = None,
    partial: bool = False,
    steps: int | None = None,
    images: UserPath | None = None,
    methods: Iterable[str] | None = None,
    tree: UserPath | None = None,
    replay_per_class: int | None = None,
    keep_versions: int | None = None,
    seed: int = 0,
    background: bool = False,
) -> Report:
    """Teach examples or negatives, and make the result current if it passes the acceptance test.

    The arguments are the options of `rtiod learn`. Raises `UpdateRejectedError` if the update is rejected.
    methods: names from `rtiod.continual.methods.Method`; by default, those of `mode`.
    """
    seconds, tree_path = minutes and 60 * minutes, Path(tree) if tree else None
    options = UpdateOptions(
        *parse_mode_and_methods(mode, methods), seconds, steps, partial, tree_path, seed, background
    )
    image_directory = Path(images) if images else None
    examples = read_examples(new_classes, image_directory) if new_classes else None
    negative_set = read_negatives(negatives, None if examples else image_directory) if negatives else None
    regression_set = read_labels(Path(check), split="val") if check else None
    if not (source := examples or negative_set or regression_set):
        raise RtiodError("there is nothing to learn; give --new-classes, --negatives or both")
    provenance = Provenance(action="learn", source=get_display_name(source.path))
    directory = ModelDirectory.open(model)
    with directory.lock_for_writing(), publish_update_status(directory, provenance.source) as status:
        parent = ModelState.load(directory)
        store_retention(directory, keep_versions=keep_versions, replay_per_class=replay_per_class)
        if regression_set:
            paths = (str(image.path) for image in regression_set.images)
            labels = StoredLabels.model_validate(convert_to_coco(regression_set.classes, regression_set.images, paths))
            store_regression_set(directory, parent, regression_set.path, labels)
            console.print(f"Every update is now checked on these {len(regression_set.images)} images.")
        if not examples and not negative_set:
            return Report.create_untested(parent.version, provenance.source)
        return apply_update(directory, parent, examples, negative_set, options, provenance, status)


def apply_update(
    directory: ModelDirectory,
    parent: ModelState,
    examples: Dataset | None,
    negatives: Dataset | None,
    options: UpdateOptions,
    provenance: Provenance,
    status: UpdateStatus,
) -> Report:
    """Run the four stages of `learn` on `parent`. Requires the write lock."""
    status.stage = "embedding"
    image_count = sum(len(dataset.images) for dataset in (examples, negatives) if dataset)
    if options.background and (options.trains_network or image_count > _MAX_FOREGROUND_IMAGES):
        lower_process_priority()
    data = prepare_phase_data(parent, examples, negatives, options, provenance.source)
    if not group_objects_by_class(data.frames + data.negatives):
        warning = f"{provenance.source} has no boxes and raises no false alarm, so there was nothing to learn."
        return Report.create_untested(parent.version, provenance.source).model_copy(
            update={"warnings": [warning, *data.warnings]}
        )

    if options.mode is Mode.full:
        update = update_full(directory, parent, data, options, status)
    elif options.mode is Mode.branch:
        from rtiod.continual.update_network import update_network  # imports torch

        update = update_network(directory, parent, data, options, status)
    else:
        with observe_progress(status.set_training_progress):
            update = update_gallery(directory, parent, data, FitBudget.from_options(options))

    status.stage, status.progress = "comparing with the current version", 0.95
    comparisons = [*update.comparisons, *compare_on_replay(parent, update.state, data.memory, update.frames)]
    report = evaluate_changes(directory, parent, update.state, comparisons)
    report.warnings[:0] = [*data.warnings, *update.warnings]
    if options.steps and not options.trains_network:
        report.warnings.append("--steps had no effect, since this mode trains nothing; add --mode branch to train.")

    replay_per_class = read_retention(directory).replay_per_class
    memory = extend_replay_memory(data.memory, update.state, update.frames, data.negatives, replay_per_class, options)
    details = {"mode": options.mode.value, "seed": options.seed, **update.details}
    provenance = provenance.model_copy(update={"details": details})
    report = commit_update(
        directory, update.state, report, provenance, lambda path: memory.write(path, update.state.classes)
    )
    if report.reason:
        raise UpdateRejectedError(report)
    return report
