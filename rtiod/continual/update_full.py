"""The full update: each class trains on the network that can learn it."""

from dataclasses import replace

from rtiod.continual.objects.budget import FitBudget
from rtiod.continual.options import UpdateOptions
from rtiod.continual.phase_data import PhaseData
from rtiod.continual.routing import Routes, select_general_labels
from rtiod.continual.update import Update
from rtiod.continual.update_gallery import update_gallery
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.update_status import UpdateStatus
from rtiod_runtime.utils.progress import observe_progress


def update_full(
    directory: ModelDirectory, parent: ModelState, data: PhaseData, options: UpdateOptions, status: UpdateStatus
) -> Update:
    """Train the general network's classes of `data` on its frozen features, and the others in the model's network."""
    general = Update(parent, [], [])
    if general_labels := select_general_labels(parent, data):
        status.stage = "training"
        with observe_progress(status.set_training_progress):
            general = _update_general_classes(directory, parent, data, general_labels, options)
        if not (data := data.select_labels(data.labels - general_labels)).labels:
            return general

    from rtiod.continual.update_network import update_network  # imports torch

    own = update_network(directory, general.state, data, options, status)
    return replace(own, comparisons=general.comparisons + own.comparisons, frames=general.frames + own.frames)


def _update_general_classes(
    directory: ModelDirectory, parent: ModelState, data: PhaseData, labels: set[int], options: UpdateOptions
) -> Update:
    budget = FitBudget.from_options(options, len(labels) / len(data.labels))
    # The other classes keep their box counts, so that the change that trains them records their examples.
    old_counts = dict(enumerate(info.boxes for info in parent.classes))
    classes = [
        info if label in labels else info.model_copy(update={"boxes": old_counts.get(label, 0)})
        for label, info in enumerate(data.classes)
    ]
    data = replace(data.select_labels(labels), classes=classes)
    update = update_gallery(directory, parent, data, budget, Routes(set(), labels))
    comparisons = [replace(each, step="full") for each in update.comparisons]
    return replace(update, comparisons=comparisons, details={"steps": budget.step_count})
