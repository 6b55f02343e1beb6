"""Comparisons that need only embeddings: the packaged reference set, and the examples in the parent's gallery."""

from collections.abc import Iterator
from functools import cache
from pathlib import Path

import numpy as np

from rtiod_runtime.acceptance.comparison import REFERENCE_SET, Comparison, compare_on_embeddings, map_class_indices
from rtiod_runtime.acceptance.matching import NO_CLASS
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin

REFERENCE_DIRECTORY = Path(__file__).with_name("reference")
_MAX_STORED_EXAMPLES = 1500


@cache
def load_reference_set(embedding_id: str) -> Embeddings | None:
    """Return the packaged examples for a network, named by catalogue meaning. They are in no gallery."""
    path = next((path for path in REFERENCE_DIRECTORY.glob("*.safetensors") if path.stem == embedding_id), None)
    return Embeddings.from_bytes(path.read_bytes(), str(path)) if path else None


def compare_galleries(parent: ModelState, update: ModelState) -> Iterator[Comparison]:
    if parent.embeddings and update.embeddings and parent.manifest.embedding_id == update.manifest.embedding_id:
        yield from _compare_on_reference_set(parent, update)
        yield from _compare_on_stored_examples(parent, update)


def _compare_on_reference_set(parent: ModelState, update: ModelState) -> Iterator[Comparison]:
    if not (reference := load_reference_set(parent.manifest.embedding_id)):
        return
    # A class that was merely added yields its meaning to a class that is taught under the user's own name.
    by_meaning = {info.meaning: label for label, info in enumerate(update.classes) if info.name != info.meaning}
    labels = np.array([by_meaning.get(name, NO_CLASS) for name in reference.names])
    for name, mask in (("reference signs", labels >= 0), ("reference background", reference.names == BACKGROUND)):
        yield compare_on_embeddings(
            name, reference[mask], labels[mask], parent, update, tolerance=REFERENCE_SET, is_fixed_set=True
        )


def _compare_on_stored_examples(parent: ModelState, update: ModelState) -> Iterator[Comparison]:
    old, new = parent.postprocessor.gallery_classifier, update.postprocessor.gallery_classifier
    assert old and new
    labels = np.where(old.slots >= 0, map_class_indices(parent.classes, update.classes)[old.slots.clip(0)], NO_CLASS)
    # An example that the update drops or relabels was corrected or retracted, which is no regression.
    new_labels = np.where(new.slots >= 0, new.slots, NO_CLASS).tolist()
    kept = set(zip(map(bytes, new.embeddings.vectors), new_labels, strict=True))
    is_kept = np.array([key in kept for key in zip(map(bytes, old.embeddings.vectors), labels.tolist(), strict=True)])
    origins = [Origin.taught] if load_reference_set(parent.manifest.embedding_id) else [Origin.taught, Origin.base]
    is_example = is_kept & np.isin(old.embeddings.origins, origins) & (old.conflicts < 0)
    for name, mask in (("stored examples", labels >= 0), ("stored background", old.embeddings.names == BACKGROUND)):
        indices = np.flatnonzero(is_example & mask)
        indices = indices[:: 1 + len(indices) // _MAX_STORED_EXAMPLES]
        yield compare_on_embeddings(name, old.embeddings[indices], labels[indices], parent, update, is_in_gallery=True)


def describe_conflicts(parent: ModelState, update: ModelState) -> Iterator[str]:
    """Yield a warning for each pair of a label and a class whose objects the update's new embeddings relabel."""
    old, new = parent.postprocessor.gallery_classifier, update.postprocessor.gallery_classifier
    if not old or not new or parent.manifest.embedding_id != update.manifest.embedding_id:
        return
    indices = np.flatnonzero(new.conflicts >= 0)
    probabilities = old.compute_probabilities(new.embeddings.vectors[indices])[:, : len(parent.classes)]
    old_labels = map_class_indices(parent.classes, update.classes)[probabilities.argmax(1)]
    indices = indices[(old_labels == new.conflicts[indices]) & (probabilities.max(1) > 0.5)]
    for name, label in sorted({(new.embeddings.names[index], new.conflicts[index]) for index in indices}):
        subject = f"An example of {name}" if name else "A negative"
        yield (
            f"{subject} looks like {update.classes[label].name}, so it applies only to nearly identical views; "
            "undo the update if the label is wrong."
        )


def describe_emptied_classes(parent: ModelState, update: ModelState) -> Iterator[str]:
    """Yield a warning for each class whose last example the update relabels, which no comparison counts as a loss."""
    old_ids = {
        info.id for info, is_used in zip(parent.classes, parent.postprocessor.uses_queries, strict=True) if is_used
    }
    for label, info in enumerate(update.classes):
        if (
            info.id in old_ids
            and not update.postprocessor.uses_queries[label]
            and label not in update.object_detector.labels
        ):
            yield f"All examples of {info.name} now have another label, so it is never reported; teach or remove it."
