import hashlib
import json
import shutil
import subprocess
import sys

import numpy as np
import pytest

from rtiod import Detector
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.embeddings import EMBEDDINGS_FILENAME, Embeddings, Origin
from support import STORED_MODELS, read_directory_contents, run_failing, run_rtiod
from teaching import detect_names, read_replay_names

MEANINGS = ["regulatory--stop", "regulatory--no-u-turn", "warning--children", "warning--roadworks"]


@pytest.fixture
def catalogue_model(tiny):
    """A tiny model with a synthetic catalogue. Its first class represents the first meaning."""
    version = (directory := ModelDirectory(tiny)).read_version()
    first, *others = version.manifest.classes
    content = Embeddings.from_vectors(np.eye(4), MEANINGS, Origin.catalogue, range(4)).to_bytes()
    (version.path / EMBEDDINGS_FILENAME).write_bytes(content)
    fields = {
        "classes": [first.model_copy(update={"name": "halt", "meaning": MEANINGS[0]}), *others],
        "embeddings_sha256": hashlib.sha256(content).hexdigest(),
    }
    directory.add_copy(version.path, version.manifest.model_copy(update=fields))
    return tiny


def list_class_names(model):
    return [row["name"] for row in json.loads(run_rtiod("classes", "--model", model, "--json"))]


def test_add_names_and_patterns_adds_each_meaning_once(catalogue_model):
    before = list_class_names(catalogue_model)
    run_rtiod("classes", "add", "Regulatory--No-U-Turn--g1", "warning--*", "--model", catalogue_model)
    assert list_class_names(catalogue_model) == before + MEANINGS[1:]
    run_rtiod("classes", "--model", catalogue_model, "add", "*")
    assert ModelDirectory(catalogue_model).list_version_numbers() == [1, 2, 3, 4]
    run_rtiod("classes", "remove", "warning--*", "halt", "--model", catalogue_model)
    run_rtiod("classes", "add", MEANINGS[0], "--model", catalogue_model)
    assert list_class_names(catalogue_model) == [*before[1:], MEANINGS[1], MEANINGS[0]]


def test_add_imports_no_inference_library(catalogue_model):
    program = "import sys, atexit; from rtiod.cli import main; atexit.register(lambda: print(*sys.modules)); main()"
    command = [sys.executable, "-c", program, "classes", "add", "*", "--model", catalogue_model]
    output = subprocess.check_output(command, text=True).split()
    assert "Version" in output
    assert not {"torch", "onnxruntime", "scipy", "av"}.intersection(output)


@pytest.mark.parametrize(
    ("words", "expected"), [("U turn", [1]), ("warning", [2, 3]), ("roadwroks", [3]), ("unicorn", [])]
)
def test_search_words_or_misspelling_lists_matches(words, expected, catalogue_model):
    rows = json.loads(run_rtiod("classes", "search", *words.split(), "--model", catalogue_model, "--json"))
    assert [row["name"] for row in rows] == [MEANINGS[index] for index in expected]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("add", "warning--children", "regulatory--no-uturn"), "did you mean regulatory--no-u-turn"),
        (("remove", "hallt"), "did you mean halt"),
        (("remove", "*"), "no class left"),
        (("rename", "*", "one"), "one class at a time"),
        (("rename", "halt", " "), "cannot name a class"),
        (("rename", "halt", "x" * 600), "has 600 characters"),
    ],
)
def test_edit_invalid_arguments_changes_nothing(arguments, message, catalogue_model):
    before = read_directory_contents(catalogue_model)
    assert message in run_failing("classes", *arguments, "--model", catalogue_model)
    assert read_directory_contents(catalogue_model) == before


def test_add_coco_classes_needs_no_sign_catalogue(tiny):
    assert "the catalogue has no class" in run_failing("classes", "add", "warning--*", "--model", tiny)
    run_rtiod("classes", "add", "car", "Person", "traffic light", "--model", tiny)
    classes = ModelDirectory(tiny).read_version().manifest.classes[-3:]
    assert [info.meaning for info in classes] == ["car", "person", "traffic light"]


def test_add_removed_class_by_name_restores_it(tmp_path):
    run_rtiod("init", "--model", model := tmp_path / "model")
    (expected,) = (info for info in ModelDirectory(model).read_version().manifest.classes if info.name == "stop")
    run_rtiod("classes", "remove", "stop", "--model", model)
    run_rtiod("classes", "add", "stop", "--model", model)
    assert ModelDirectory(model).read_version().manifest.classes[-1] == expected


def test_remove_name_with_wildcard_twice_removes_one_class(tmp_path):
    run_rtiod("init", "--model", model := tmp_path / "model")
    run_rtiod("classes", "rename", "snow", "speed*", "--model", model)
    run_rtiod("classes", "remove", "speed*", "--model", model)
    assert "any more" in run_failing("classes", "remove", "speed*", "--model", model)
    assert "speed limit 50" in list_class_names(model)


def test_edits_past_keep_versions_prune_no_learned_version(tiny):
    (directory := ModelDirectory(tiny)).retention_path.write_text('{"keep_versions": 2}')
    for index in range(5):
        run_rtiod("classes", "rename", list_class_names(tiny)[0], f"name {index}", "--model", tiny)
    assert directory.list_version_numbers() == [1, 2, 6, 7]


def test_rename_and_remove_keep_every_other_class(taught, tmp_path):
    model = shutil.copytree(taught, tmp_path / "model")
    assert "already has" in run_failing("classes", "rename", "flood", "STOP", "--model", model)
    run_rtiod("classes", "rename", "flood", "high water", "--model", model)
    run_rtiod("classes", "rename", "stop", "halt", "--model", model)
    run_rtiod("classes", "remove", "charging point", "speed limit 2*", "--model", model)
    assert detect_names(model, ["flood", "stop"]) == ["halt", "high water"]
    assert "charging point" not in detect_names(model, ["charging point"])
    assert read_replay_names(model) == {"high water"}
    old, new = (ReplayMemory.read(ModelDirectory(model).read_version(number)).appearance for number in (2, 5))
    assert np.array_equal(new[max(new)].mean, old[max(old)].mean)
    assert max(new) == len(list_class_names(model)) - 1


def test_remove_keeps_scores_of_a_stored_branch(tiny):
    def compute_top_scores():
        detections = Detector(tiny, 0)(STORED_MODELS / "frame.png")
        return sorted(detections.scores[np.array(detections.names) == kept])[-3:]

    first, *_, kept = list_class_names(tiny)
    before = compute_top_scores()
    run_rtiod("classes", "remove", first, "--model", tiny)
    assert compute_top_scores() == before != []
