import json
import shutil
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest

from rtiod import Detector, RtiodError
from rtiod.versioning.export import export_version
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.model_store.directory import STARTER_PATH, ModelDirectory
from rtiod_runtime.model_store.export_cache import ExportCache
from rtiod_runtime.model_store.history import read_history
from rtiod_runtime.model_store.retention import prune_versions, read_retention, store_retention
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.images import read_image
from support import STORED_MODELS, read_directory_contents, run_failing, run_rtiod


def test_starter_is_small_and_has_no_images():
    files = [path for path in STARTER_PATH.rglob("*") if path.is_file()]
    assert sum(path.stat().st_size for path in files) < 20e6
    assert {path.name for path in files} == {
        "manifest.json",
        "weights.safetensors",
        "appearance.safetensors",
        "embeddings.safetensors",
    }


def test_open_default_path_creates_starter(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    assert "stop" in run_rtiod("classes")
    assert ModelDirectory(tmp_path / "rtiod/model").list_version_numbers() == [1]


def test_open_missing_path_raises(photo, tmp_path):
    assert "does not exist" in run_failing("detect", photo, "--model", tmp_path / "typo")
    assert not (tmp_path / "typo").exists()


def test_init_used_directory_changes_nothing(tiny, tmp_path):
    (tmp_path / "photos").mkdir()
    (tmp_path / "photos/a.txt").write_text("mine")
    before = read_directory_contents(tmp_path)
    assert "already holds a model" in run_failing("init", "--model", tiny)
    assert "other files" in run_failing("init", "--model", tmp_path / "photos")
    assert read_directory_contents(tmp_path) == before


def test_cache_damaged_graph_is_rebuilt(tiny, photo):
    expected = Detector(tiny, 0)(photo).to_list()
    for graph in (tiny / "cache").iterdir():
        graph.write_bytes(graph.read_bytes()[:-100] + bytes(100))
    damaged = read_directory_contents(tiny / "cache")
    assert Detector(tiny, 0)(photo).to_list() == expected
    assert read_directory_contents(tiny / "cache") != damaged


def test_version_damaged_weights_error_names_file(model):
    shutil.rmtree(model / "cache")
    weights = model / "versions/0001/weights.safetensors"
    weights.write_bytes(weights.read_bytes()[:-4] + b"oops")
    with pytest.raises(RtiodError, match=r"weights\.safetensors is missing or damaged"):
        Detector(model)


def test_version_newer_format_raises(model):
    (model / "versions/0001/manifest.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(RtiodError, match="upgrade rtiod"):
        Detector(model)


def test_lock_second_writer_is_refused(model):
    with ModelDirectory(model).lock_for_writing():
        assert "another rtiod" in run_failing("rollback", "--model", model, "--to", 1)


def test_lock_brief_writer_delays_others_without_failing_them(tiny):
    with ThreadPoolExecutor(1) as pool:
        with ModelDirectory(tiny).lock_for_writing(is_brief=True):
            rollback = pool.submit(ModelDirectory(tiny).rollback)
            assert not wait([rollback], 0.3).done
        assert rollback.result().number == 1


def test_add_interrupted_never_exposes_a_version_without_its_report(tiny, monkeypatch):
    directory, report_existed = ModelDirectory(tiny), []

    def interrupt_rename(*_):
        report_existed.append(directory.get_report_path(3, ".json").exists())
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, directory.stage_version() as staged, pytest.raises(KeyboardInterrupt):
        patch.setattr("rtiod_runtime.model_store.directory.replace_atomically", interrupt_rename)
        directory.add_version(staged, {".json": b"{}"})
    assert report_existed == [True]
    assert directory.add_copy(directory.read_version().path).number == 3
    assert not directory.get_report_path(3, ".json").exists()


def test_history_after_rollback_marks_current_version(model):
    ModelDirectory(model).add_copy(STARTER_PATH)
    assert "2 *" in run_rtiod("history", "--model", model)
    run_rtiod("rollback", "--model", model, "--to", 1)
    assert "1 *" in run_rtiod("history", "--model", model)
    assert "no parent" in run_failing("rollback", "--model", model)
    assert "no version 7" in run_failing("rollback", "--model", model, "--to", 7)


@pytest.mark.parametrize("stored", sorted(STORED_MODELS.glob("format-?")), ids=lambda path: path.name)
def test_open_every_released_format_reproduces_detections(stored, tmp_path):
    """Each example was written by the release that introduced its format. Never regenerate one."""
    directory = ModelDirectory.open(shutil.copytree(stored, tmp_path / "model"))
    expected = json.loads(stored.with_suffix(".json").read_text())
    assert [entry.problem for entry in read_history(directory)] == [None] * len(expected)
    for number, recorded in zip(directory.list_version_numbers(), expected, strict=True):
        version = directory.read_version(number)
        assert len(ReplayMemory.read(version).replay) == recorded["replay"]
        assert list(ReplayMemory.read(version).appearance) == recorded["appearance"]
        export_version(directory, version, BackendConfig("onnx", "fp32"))  # in process, to import torch only once
        detector = Detector(directory.path, version=number, precision="fp32", backend="onnx")
        assert (list(detector.classes), detector.thresholds.tolist()) == (recorded["classes"], recorded["thresholds"])
        detections = detector.detect_candidates(read_image(STORED_MODELS / "frame.png"))[:5]
        assert detections.names == recorded["names"]
        np.testing.assert_allclose(
            np.column_stack((detections.xyxy, 100 * detections.scores)), recorded["rows"], atol=0.05
        )


def test_prune_keeps_current_parent_and_first_versions(tiny):
    directory = ModelDirectory(tiny)
    update = directory.read_version(2)
    for parent in range(2, 8):
        directory.add_copy(update.path, update.manifest.model_copy(update={"parent": parent}))
    directory.rollback(4)
    required = ExportCache(directory, BackendConfig("onnx", "fp32")).store(update.manifest, b"graph")
    stale = ExportCache(directory, BackendConfig("onnx", "fp32")).store(directory.read_version(1).manifest, b"graph")
    store_retention(directory, keep_versions=2)
    assert prune_versions(directory) == [2, 5, 6]
    assert directory.list_version_numbers() == [1, 3, 4, 7, 8]
    assert (required.exists(), stale.exists(), directory.get_report_path(2).exists()) == (True, False, False)


def test_prune_rejected_versions_evict_no_accepted_one(tiny):
    directory = ModelDirectory(tiny)
    update = directory.read_version(2)
    for number in range(3, 12):
        directory.add_copy(update.path, update.manifest.model_copy(update={"parent": min(number - 1, 5)}))
        if number > 5:
            directory.get_report_path(number, ".txt").write_text("it learned nothing")
    directory.rollback(5)
    store_retention(directory, keep_versions=4)
    assert prune_versions(directory) == [6, 7, 8]
    history = json.loads(run_rtiod("history", "--model", tiny, "--json"))
    assert [each["version"] for each in history if each["rejected"]] == [9, 10, 11]
    assert [each["model_id"] for each in history if each["current"]] == [update.manifest.model_id]
    directory.rollback(11)
    assert read_history(directory)[-1].problem is None


def test_retention_omitted_settings_persist(tiny):
    directory = ModelDirectory(tiny)
    store_retention(directory, keep_versions=50, replay_per_class=0)
    store_retention(directory, keep_versions=None, replay_per_class=None)
    assert read_retention(directory).model_dump() == {"keep_versions": 50, "replay_per_class": 0}
    directory.retention_path.write_text('{"keep_versions": 0}')
    with pytest.raises(RtiodError, match=r"retention\.json is damaged"):
        prune_versions(directory)


@pytest.mark.parametrize("name", ["cache", "reports", ".lock", "versions/0002/replay"])
def test_open_symbolic_link_is_refused(name, tiny, labels, tmp_path):
    (outside := tmp_path / "outside").mkdir()
    shutil.rmtree(tiny / name, ignore_errors=True)
    (tiny / name).symlink_to(outside)
    assert "is a link" in run_failing("learn", "--new-classes", labels, "--model", tiny)
    assert not list(outside.iterdir())


def test_replay_path_outside_directory_is_refused(tiny, labels):
    replay = tiny / "versions/0002/replay.json"
    shutil.copy(tiny / "versions/0002/replay/00000.jpg", tiny.parent / "private.jpg")
    replay.write_text(replay.read_text().replace("replay/00000.jpg", "../../../private.jpg"))
    assert "leads outside" in run_failing("learn", "--new-classes", labels, "--model", tiny)


def test_export_oversized_architecture_is_refused(tiny):
    manifest = json.loads((path := tiny / "versions/0002/manifest.json").read_text())
    manifest["architecture"]["backbone"] |= {"widths": [4096] * 4, "depths": [64] * 4}
    path.write_text(json.dumps(manifest))
    assert "weights" in run_failing("export", "--model", tiny)
