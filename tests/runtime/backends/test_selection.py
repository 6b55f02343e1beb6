import os
import subprocess
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

from fake_gpu import install_fake_gpu
from rtiod import RtiodError
from rtiod_runtime.backends import benchmark, selection
from rtiod_runtime.backends.selection import resolve_backend_config, select_backend
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.export_cache import ExportCache
from rtiod_runtime.utils import gpu_device
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.gpu_device import find_gpu
from support import run_failing

CUDA = BackendConfig("cuda", "fp16")


@pytest.fixture
def machine(tiny, monkeypatch, tmp_path):
    """Every backend is installed. `latencies` has those that work, by name; `measured` records measurements."""
    install_fake_gpu(monkeypatch, tmp_path / "cache")
    directory, latencies, measured = ModelDirectory(tiny), {"onnx fp32": 99}, []

    def measure_latency(_directory, _version, config):
        measured.append(str(config))
        if str(config) not in latencies:
            raise RtiodError("it crashed")
        return latencies[str(config)]

    monkeypatch.setattr(benchmark, "measure_latency", measure_latency)
    monkeypatch.setattr(ExportCache, "read_or_create", lambda *_: b"")
    monkeypatch.setattr(gpu_device, "find_missing_requirement", lambda _: None)
    monkeypatch.setattr(selection, "open_version", lambda *_: None)

    def select(**changes):
        version = directory.read_version()
        version = type(version)(**vars(version) | {"manifest": version.manifest.model_copy(update=changes)})
        return select_backend(directory, version, "auto", None, 0)

    return SimpleNamespace(latencies=latencies, measured=measured, select=select)


@pytest.mark.parametrize("fastest", ["tensorrt fp16", "torch-cuda fp16", "cuda fp16"])
def test_auto_selects_lowest_latency_and_measures_once(fastest, machine):
    machine.latencies |= {"tensorrt fp16": 3, "torch-cuda fp16": 3, "cuda fp16": 3, fastest: 2}
    assert str(machine.select().config) == str(machine.select(weights_sha256="new").config) == fastest
    assert len(machine.measured) == len(set(machine.measured)) == 4


def test_auto_failed_config_is_reported_and_not_measured_again(machine):
    machine.latencies["cuda fp32"] = 9
    for weights in ("first", "second"):
        result = machine.select(weights_sha256=weights)
        assert str(result.config) == "cuda fp32"
        assert "tensorrt fp16: it crashed" in result.reasons
    assert len(machine.measured) == len(set(machine.measured))


def test_auto_faster_cpu_wins(machine):
    machine.latencies |= {"cuda fp16": 9, "onnx fp32": 5}
    assert str(machine.select().config) == "onnx fp32"


@pytest.mark.parametrize("driver_error", [None, "the NVIDIA driver cannot be initialised"])
def test_auto_without_gpu_reports_only_driver_error(driver_error, tiny, monkeypatch):
    monkeypatch.setattr(gpu_device, "find_gpu", lambda: None)
    monkeypatch.setattr(gpu_device, "get_gpu_error", lambda: driver_error)
    directory = ModelDirectory(tiny)
    result = select_backend(directory, directory.read_version(), "auto", None, 0)
    assert (result.config.on_gpu, result.reasons) == (False, [driver_error] if driver_error else [])


def test_auto_saved_config_needs_no_measurement(machine):
    assert machine.select(serving=CUDA).config == CUDA
    assert machine.measured == []


@pytest.mark.parametrize(("status", "attempt_count"), [(1, 1), (-11, 1), (-2, 2)])
def test_read_or_create_failed_gpu_export_is_not_retried_for_new_weights(
    status, attempt_count, tiny, monkeypatch, tmp_path
):
    install_fake_gpu(monkeypatch, tmp_path / "cache")
    directory, attempts = ModelDirectory(tiny), []

    def fail_export(command, **_):
        attempts.append(command)
        return subprocess.CompletedProcess(command, status, "", "Error: the build failed")

    monkeypatch.setattr(subprocess, "run", fail_export)
    cache, version = ExportCache(directory, CUDA), directory.read_version()
    for weights in ("first", "second"):
        manifest = version.manifest.model_copy(update={"weights_sha256": weights})
        with pytest.raises(RtiodError, match=r"the build failed|signal"):
            cache.read_or_create(SimpleNamespace(manifest=manifest, number=1))
    assert len(attempts) == attempt_count
    if attempt_count == 1:
        os.utime((record := cache.get_failure_record(manifest)).path, (0, 0))
        assert record.read() is None


def test_measure_latency_child_process_returns_milliseconds_or_cause(tiny):
    directory, config = ModelDirectory(tiny), BackendConfig("onnx", "fp32")
    assert benchmark.measure_latency(directory, directory.read_version(), config) > 0
    with pytest.raises(RtiodError, match="99"):
        benchmark.measure_latency(directory, SimpleNamespace(number=99), CUDA)


@pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is a dependency on x86 only")
@pytest.mark.parametrize(("features", "backend"), [("avx2", "openvino"), ("avx2 avx_vnni", "onnx"), ("asimd", "onnx")])
def test_resolve_backend_config_int8_follows_cpu_features(features, backend, tiny, monkeypatch):
    monkeypatch.setattr(selection, "read_cpu_features", lambda: set(features.split()))
    manifest = ModelDirectory(tiny).read_version().manifest.model_copy(update={"int8_backend": "onnx"})
    assert resolve_backend_config(manifest, "cpu", "int8") == (backend, "int8")


@pytest.mark.skipif(bool(find_gpu()), reason="this machine has a GPU")
@pytest.mark.parametrize("backend", ["tensorrt", "cuda", "torch-cuda"])
def test_named_backend_without_gpu_never_falls_back(backend, tiny, photo):
    assert "no NVIDIA GPU" in run_failing("detect", photo, "--model", tiny, "--backend", backend)
    assert "no NVIDIA GPU" in run_failing("export", "--model", tiny, "--format", backend)
