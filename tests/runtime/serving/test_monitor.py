"""Health and metrics."""

from types import SimpleNamespace

import numpy as np
import pytest

from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.serving.monitor import Monitor, SourceMeter
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.utils.backend_config import BackendConfig


@pytest.fixture
def create_monitor(tiny, monkeypatch):
    def create(sources=(), backend="onnx", rejected_backends=(), has_gpu=False, free_bytes=10**10, **options):
        monkeypatch.setattr("rtiod_runtime.serving.monitor.find_gpu", lambda: has_gpu)
        monkeypatch.setattr("rtiod_runtime.serving.monitor.get_gpu_error", lambda: None)
        monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=free_bytes))
        detector = SimpleNamespace(
            version=ModelDirectory(tiny).read_version(),
            model_id="id",
            backend_config=BackendConfig(backend, "fp16"),
            rejected_backends=rejected_backends,
        )
        return Monitor(sources, SimpleNamespace(detector=detector, failure=None), **options)

    return create


@pytest.mark.parametrize(
    ("frame_times", "has_ended", "expected_state", "expected_fps"),
    [
        ([], False, "waiting", 0),
        ([99.8, 99.9, 100], False, "up", 10),
        ([88, 92, 96], False, "up", 0.25),
        ([80, 81], False, "down", 0),
        ([80, 81], True, "ended", 0),
    ],
)
def test_source_meter_derives_state_and_rate_from_frame_times(frame_times, has_ended, expected_state, expected_fps):
    meter = SourceMeter("camera")
    meter.samples.extend((frame_time, 0.01) for frame_time in frame_times)
    status = meter.get_status(100, has_ended)
    assert (status.state, status.fps) == (expected_state, expected_fps)


@pytest.mark.parametrize(
    ("has_gpu", "backend", "rejected_backends", "expected_status", "expected_cause"),
    [
        (False, "onnx", ["there is no GPU"], "ok", None),
        (True, "tensorrt", [], "ok", None),
        (True, "onnx", ["TensorRT needs pycuda"], "degraded", "TensorRT needs pycuda"),
        (True, "onnx", [], "ok", "a CPU backend was chosen"),
    ],
)
def test_health_with_idle_gpu_reports_cause(
    has_gpu, backend, rejected_backends, expected_status, expected_cause, create_monitor
):
    monitor = create_monitor(backend=backend, rejected_backends=rejected_backends, has_gpu=has_gpu)
    health = monitor.get_health()
    assert health.status == expected_status
    assert health.gpu_unused == (expected_cause and f"The GPU is not in use: {expected_cause}")
    assert monitor.registry.get_sample_value("rtiod_gpu_unused") == bool(expected_cause)


@pytest.mark.parametrize("condition", ["black", "frozen"])
def test_health_with_faulty_feed_is_degraded_until_recovery(condition, create_monitor):
    monitor = create_monitor([SimpleNamespace(name="camera")])
    for frame_condition, expected_status in ((condition, "degraded"), ("ok", "ok")):
        frame = Frame(0, "camera", 0, np.zeros((4, 4, 3), np.uint8), condition=frame_condition)
        monitor.write(SimpleNamespace(frame=frame, detections=SimpleNamespace(names=[])))
        health = monitor.get_health()
        assert (health.status, health.sources[0].condition) == (expected_status, frame_condition)
        value = monitor.registry.get_sample_value(f"rtiod_source_{condition}", {"source": "camera"})
        assert value == len(health.warnings) == (frame_condition == condition)


@pytest.mark.parametrize(("has_fix", "expected_status"), [(None, "ok"), (True, "ok"), (False, "degraded")])
def test_health_reports_gps_fix_and_vehicle_id(has_fix, expected_status, create_monitor):
    monitor = create_monitor(locator=SimpleNamespace(has_fix=has_fix), vehicle_id="van-7")
    health = monitor.get_health()
    assert (health.status, health.gps_fix, health.vehicle_id) == (expected_status, has_fix, "van-7")
    assert monitor.registry.get_sample_value("rtiod_gps_fix") == has_fix


def test_health_with_low_disk_space_is_degraded(create_monitor, tmp_path):
    monitor = create_monitor(free_bytes=20_000_000, output_paths=[tmp_path / "missing/events.jsonl", None])
    health = monitor.get_health()
    assert (health.status, health.warnings) == ("degraded", ["Disk space is low: 20 MB free"])
    assert monitor.registry.get_sample_value("rtiod_disk_low") == 1
