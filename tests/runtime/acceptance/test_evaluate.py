"""The acceptance test on changes that arrive as embeddings, as from a pack or a peer."""

import numpy as np
import pytest

from rtiod_runtime.acceptance.commit import commit_update
from rtiod_runtime.acceptance.evaluate import evaluate_changes
from rtiod_runtime.acceptance.gallery_comparisons import load_reference_set
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.directory import STARTER_PATH, ModelDirectory
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin
from rtiod_runtime.model_store.manifest import Provenance


@pytest.fixture
def directory(tmp_path):
    """The starter without an export, which this evaluation must not need."""
    with (directory := ModelDirectory(tmp_path / "model")).lock_for_writing():
        directory.add_copy(STARTER_PATH)
    return directory


def relabel_stop_signs(directory, name, indices):
    """Commit a change that gives the reference stop signs at `indices` the label `name`, and return its report."""
    parent = ModelState.load(directory)
    reference = load_reference_set(parent.manifest.embedding_id)
    vectors = reference.vectors[reference.names == "regulatory--stop"][indices]
    embeddings = Embeddings.from_vectors(vectors, name, Origin.taught, np.array(indices) + 1)
    update = parent.with_log(parent.log.record_update(parent.classes, embeddings))
    report = evaluate_changes(directory, parent, update)
    return commit_update(directory, update, report, Provenance(action="merge", source="test"))


def test_reference_set_covers_every_starter_class(directory):
    state = ModelState.load(directory)
    rows = [row for row in evaluate_changes(directory, state, state).rows if row.checked_on == "reference signs"]
    assert [row.name for row in rows] == list(state.manifest.class_names)
    assert all(row.boxes >= 60 and row.found > 0.7 * row.boxes for row in rows)
    assert not directory.cache_path.exists()


@pytest.mark.parametrize("name", ["give way", BACKGROUND])
def test_evaluate_one_wrong_label_is_local_and_names_conflicting_class(name, directory):
    report = relabel_stop_signs(directory, name, [0])
    assert report.reason is None
    assert "looks like stop" in report.warnings[0]
    assert sum(row.found_before - row.found for row in report.rows) == 1


@pytest.mark.parametrize("name", ["give way", BACKGROUND])
def test_evaluate_many_wrong_labels_are_rejected(name, directory):
    assert relabel_stop_signs(directory, name, range(12)).reason.startswith("stop loses")
    assert directory.read_current_number() == 1


def test_evaluate_small_losses_are_rejected_once_they_add_up(directory):
    reasons = [relabel_stop_signs(directory, "give way", [index, index + 1]).reason for index in range(0, 8, 2)]
    assert reasons[0] is None
    assert "since its best version, now seen as give way" in reasons[-1]
