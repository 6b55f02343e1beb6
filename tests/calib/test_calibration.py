import json
import shutil

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtiod.data.coco_writer import write_coco
from rtiod.data.dataset import LabelledImage
from rtiod_calib import int8
from rtiod_calib.plot import PLOT
from rtiod_calib.stage_timing import STAGES
from rtiod_calib.thresholds import Ranking, find_threshold, rank_detections
from rtiod_runtime.backends import ExportBackend
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import STARTER_PATH, ModelDirectory
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig
from support import parse_json_lines, read_directory_contents, run_cli, run_failing, run_rtiod


@pytest.fixture(scope="session")
def exported_small_starter(build_once):
    def build(path):
        manifest, directory = Version.read(1, STARTER_PATH).manifest, ModelDirectory(path)
        with directory.lock_for_writing():
            changes = {"preprocessing": Preprocessing(width=640, height=384), "serving": BackendConfig("onnx", "int8")}
            directory.add_copy(STARTER_PATH, manifest.model_copy(update=changes))
        for precision in ("int8", "fp32"):
            run_rtiod("export", "--model", path, "--format", "onnx", "--precision", precision, "--served")

    return build_once("exported-small-starter", build)


@pytest.fixture
def model(exported_small_starter, tmp_path):
    """The starter at a quarter of its input area, which is faster and still detects the synthetic signs."""
    return shutil.copytree(exported_small_starter, tmp_path / "model")


def test_calib_latency_times_stages_and_saves_most_accurate_config(model, labels, photo, tmp_path):
    options = ["--data", labels, "--size", "640x384", "--size", "256x192", "--precision", "int8", "--frames", 3]
    options += ["--backend", "onnx", "--target-fps", 0.1, "--save", "--plot", tmp_path / "plot.png", "--json"]
    result = json.loads(run_rtiod("calib", "latency", "--model", model, *options))
    large, small = result["settings"]
    assert small["ap"] < large["ap"]
    assert result["recommended"] == large
    assert list(large["milliseconds"]) == [*STAGES, "frame", "capture_to_detection"]
    assert all(
        0 < each["p50"] <= each["p95"] <= each["p99"] <= each["worst"] for each in large["milliseconds"].values()
    )
    assert 30 < large["peak_megabytes"] < 400  # without torch, which this process holds
    assert "onnxruntime" in result["machine"]["libraries"]
    assert (tmp_path / "plot.png").stat().st_size > 5000
    assert PLOT.matches_content(tmp_path / "plot.png")
    saved = VersionDetector(model).version
    assert (saved.number, saved.manifest.preprocessing.width) == (2, 640)
    assert "stop" in VersionDetector(model)(photo).names


def test_calib_latency_unreachable_rate_saves_nothing(model, labels):
    options = ["--data", labels, "--precision", "int8", "--backend", "onnx", "--frames", 1]
    options += ["--target-fps", 1e6, "--save"]
    assert "no setting keeps" in run_failing("calib", "latency", "--model", model, *options)
    assert ModelDirectory(model).list_version_numbers() == [1]


@pytest.mark.parametrize("is_input", [True, False])
def test_calib_latency_plot_never_overwrites_photo(is_input, tiny, photo, tmp_path):
    (directory := tmp_path / "photos").mkdir()
    user_photo = shutil.copy(photo, directory / "a.png")
    line = run_failing(
        "calib", "latency", "--model", tiny, "--images", directory if is_input else photo, "--plot", user_photo
    )
    assert ("an input" if is_input else "does not hold a plot") in line
    assert user_photo.read_bytes() == photo.read_bytes()


@pytest.mark.parametrize("command", ["calib latency", "calib parity", "calib int8", "export"])
@pytest.mark.parametrize("address", ["rtsp://admin:p@S3cr3t@cam/1", "http://cam/v?user=admin&password=p@S3cr3t"])
def test_images_option_url_is_rejected_without_password(command, address, tiny, monkeypatch):
    monkeypatch.setattr(
        "rtiod_runtime.inference.detector.select_backend", lambda *_: (None, BackendConfig("onnx", "fp32"), [])
    )
    line = run_failing(*command.split(), "--model", tiny, "--images", address)
    assert "cam" in line
    assert "S3cr3t" not in line


def test_calib_parity_incorrect_backend_fails(model, photo, monkeypatch):
    assert json.loads(run_rtiod("calib", "parity", "--model", model, "--images", photo, "--json"))["passed"]
    original = ExportBackend.__call__
    monkeypatch.setattr(ExportBackend, "__call__", lambda self, image: original(self, np.roll(image, 32, axis=1)))
    status, printed, _ = run_cli("calib", "parity", "--model", model, "--images", photo)
    assert status == 1, printed


def test_calib_parity_fp32_tolerance_is_tighter_than_int8(model, photo, monkeypatch):
    arguments = ("calib", "parity", "--model", model, "--images", photo, "--precision")
    run_rtiod(*arguments, "fp32")
    original = ExportBackend.__call__

    def scale_scores(self, image):
        detections = original(self, image)
        return detections._replace(scores=detections.scores * 0.98)

    monkeypatch.setattr(ExportBackend, "__call__", scale_scores)
    run_rtiod(*arguments, "int8")
    assert run_cli(*arguments, "fp32")[0] == 1


def test_calib_int8_unlabelled_frames_set_ranges(model, labels, photo, monkeypatch):
    monkeypatch.setattr(int8, "_RANGE_FRAME_COUNT", 3)
    assert "no replay images" in run_failing("calib", "int8", "--model", model)
    assert "AP50 against FP32" in run_rtiod("calib", "int8", "--model", model, "--images", labels.with_suffix(""))
    before, after = (VersionDetector(model, version=number) for number in (1, 2))
    assert after.version.manifest.int8_ranges != before.version.manifest.int8_ranges
    assert after.precision == "int8"
    assert sorted(after(photo).names) == sorted(before(photo).names) != []


@pytest.mark.parametrize("corrupted_layer", ["backbone.stem.0", ""], ids=["one layer", "every layer"])
def test_calib_int8_sensitive_layer_stays_float_or_fails(corrupted_layer, model, labels, monkeypatch):
    measure = int8.measure_ranges

    def measure_with_outliers(*arguments):
        return {
            name: (low, high * (1000 if name.startswith(corrupted_layer) else 1))
            for name, (low, high) in measure(*arguments).items()
        }

    monkeypatch.setattr(int8, "measure_ranges", measure_with_outliers)
    monkeypatch.setattr(int8, "_MAX_LABELLED_IMAGES", 6)
    monkeypatch.setattr(int8, "_RANGE_FRAME_COUNT", 2)
    if corrupted_layer:
        monkeypatch.setattr(int8, "_FLOAT_FRACTIONS", [0, 0.1])
        monkeypatch.setattr(int8, "MAX_AP_LOSS", 10)  # twelve boxes are too few to tell one point
        run_rtiod("calib", "int8", "--model", model, "--data", labels)
        assert corrupted_layer in ModelDirectory(model).read_version().manifest.float_layers
    else:
        before = read_directory_contents(model)
        monkeypatch.setattr(int8, "_FLOAT_FRACTIONS", [0])
        assert "nothing was changed" in run_failing("calib", "int8", "--model", model, "--data", labels)
        assert read_directory_contents(model) == before


def test_calib_thresholds_are_stored_per_class_and_applied(model, frames, tmp_path):
    """The labels leave out the stop signs that score lowest, so those are its false positives."""
    detector = VersionDetector(model)
    stops = [
        detections[np.array(detections.names) == "stop"]
        for detections in map(detector, (frame.read() for frame in frames))
    ]
    min_score = np.sort(np.concatenate([detections.scores for detections in stops]))[2]
    images = [
        LabelledImage.from_array(
            frame.read(), boxes := detections[detections.scores >= min_score].xyxy, [0] * len(boxes)
        )
        for frame, detections in zip(frames, stops, strict=True)
    ]
    path = tmp_path / "stops.json"
    write_coco(path, [ClassInfo(name="stop")], images)
    run_rtiod("calib", "thresholds", "--model", model, "--data", path, "--precision", 1)
    thresholds = dict(zip(detector.classes, VersionDetector(model).thresholds, strict=True))
    assert thresholds["stop"] > 0.6 > thresholds["give way"]

    def count_reported(*options):
        lines = parse_json_lines(run_rtiod("detect", path.with_suffix(""), "--model", model, *options))
        return sum(detections["class"] == "stop" for line in lines for detections in line["detections"])

    run_rtiod("classes", "rename", "give way", "yield", "--model", model)  # a later change keeps the thresholds
    assert 0 < count_reported() < count_reported("--threshold", 0.5)


@given(st.lists(st.tuples(st.floats(0.01, 1), st.booleans()), max_size=30), st.floats(0.1, 1))
def test_find_threshold_maximizes_recall_at_target_precision(pairs, target):
    rows = np.array(sorted(((round(score, 3), hit) for score, hit in pairs), reverse=True)).reshape(-1, 2)
    ranking = Ranking(rows[:, 0], rows[:, 1] > 0, 30)
    options = [ranking.compute_precision_recall(score) for score in ranking.scores if score >= 0.2]
    best = max((recall for precision, recall in options if precision >= target), default=None)
    if (threshold := find_threshold(ranking, target)) is None:
        assert best is None
    else:
        precision, recall = ranking.compute_precision_recall(threshold)
        assert precision >= target
        assert recall == best


def test_rank_detections_ignores_crowd_and_counts_object_once():
    image = LabelledImage.from_array(np.zeros((99, 99, 3), np.uint8), [(0, 0, 10, 10), (50, 50, 99, 99)], [0, -1])
    boxes = np.array([(0, 0, 10, 10), (0, 0, 10, 11), (60, 60, 70, 70)], np.float32)
    ranking = rank_detections([image], [Detections(boxes, np.array([0.9, 0.8, 0.7]), np.zeros(3, int), ("a",), 1)], 0)
    assert (ranking.is_true_positive.tolist(), ranking.object_count) == ([True, False], 1)
