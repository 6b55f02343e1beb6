from types import SimpleNamespace

import pytest

from rtiod_runtime.utils import gpu_device as device
from rtiod_runtime.utils.backend_config import BackendConfig


@pytest.mark.parametrize(
    ("jetson", "status", "visible", "expected"),
    [
        (True, 801, "0", "groups video and render"),
        (True, 100, "0", "groups video and render"),
        (True, None, "0", "--runtime nvidia"),
        (True, 100, "", "there is no NVIDIA GPU"),
        (False, 803, "0", "CUDA error 803"),
        (False, 100, "0", "there is no NVIDIA GPU"),
        (False, None, "0", "there is no NVIDIA GPU"),
    ],
)
def test_find_missing_requirement_distinguishes_broken_from_absent_gpu(jetson, status, visible, expected, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    monkeypatch.setattr(device, "is_jetson", lambda: jetson)
    monkeypatch.setattr(device, "_load_driver", lambda: status and SimpleNamespace(cuInit=lambda _: status))
    for name in ("find_gpu", "get_gpu_error"):
        monkeypatch.setattr(device, name, getattr(device, name).__wrapped__)
    assert expected in device.find_missing_requirement(BackendConfig("tensorrt", "fp16"))
    assert (device.get_gpu_error() is None) == expected.startswith("there is no")
