import os
import subprocess
import sys
import threading
from importlib.util import find_spec

import numpy as np
import onnx
import pytest

from rtiod_runtime import backends
from rtiod_runtime.backends.factory import open_graph
from rtiod_runtime.backends.onnx import OnnxBackend
from rtiod_runtime.utils.backend_config import BackendConfig
from toy_graph import IMAGE_SHAPE, build_toy_graph, compute_toy_outputs, save_toy_graph

needs_openvino = pytest.mark.skipif(not find_spec("openvino"), reason="OpenVINO is a dependency on x86 only")
IMAGE = np.random.default_rng(0).integers(0, 256, IMAGE_SHAPE, np.uint8)


@pytest.fixture(params=["onnx", pytest.param("openvino", marks=needs_openvino)])
def backend_name(request, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return request.param


@pytest.fixture
def backend_class(backend_name):
    if backend_name == "onnx":
        return OnnxBackend
    from rtiod_runtime.backends.openvino import OpenVinoBackend

    return OpenVinoBackend


def assert_correct(backend):
    for actual, expected in zip(backend.run(IMAGE), compute_toy_outputs(IMAGE), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=0.01)


def test_constructor_makes_first_call_on_own_thread_under_lock(backend_class, monkeypatch):
    calls, run = [], backend_class.run

    def record_call(self, image):
        calls.append((threading.get_ident(), backends._warm_up_lock.locked()))
        return run(self, image)

    monkeypatch.setattr(backend_class, "run", record_call)
    backend_class(build_toy_graph().SerializeToString(), 1, ["boxes"])
    assert calls == [(threading.get_ident(), True)]


def test_open_graph_external_weights_runs_and_is_shared(backend_name, tmp_path):
    path, config = save_toy_graph(tmp_path), BackendConfig(backend_name, "fp32")
    assert_correct(backend := open_graph(path, config, 1))
    assert open_graph(path, config, 1) is backend


@pytest.mark.parametrize("kept_fraction", [0, 0.5, 0.99])
def test_compiled_cache_truncated_file_is_not_used(kept_fraction, backend_class, tmp_path):
    arguments = (build_toy_graph().SerializeToString(), 1, ["boxes", "embeddings"])
    backend_class(*arguments)
    (path,) = (tmp_path / "cache/rtiod").glob("*/*")
    modified_time = path.stat().st_mtime_ns
    assert_correct(backend_class(*arguments))
    assert path.stat().st_mtime_ns == modified_time
    content = path.read_bytes()
    path.unlink()
    path.write_bytes(content[: int(kept_fraction * len(content))])
    assert_correct(backend_class(*arguments))


def test_compiled_cache_unusable_directory_still_runs(backend_class, tmp_path):
    (tmp_path / "cache").write_text("a file, not a directory")
    assert_correct(backend_class(build_toy_graph().SerializeToString(), 1, ["boxes", "embeddings"]))


@pytest.mark.parametrize("module", ["rtiod", "rtiod_runtime.backends.onnx", "rtiod_calib.machine"])
def test_import_disables_telemetry_before_onnxruntime_loads(module):
    script = f"""
import os, sys
values = []
class Recorder:
    def find_spec(name, *_):
        if name == "onnxruntime":
            values.append(os.environ.get("ORT_DISABLE_TELEMETRY"))
sys.meta_path.insert(0, Recorder)
import {module}, onnxruntime
assert values == ["1"], values
"""
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_inference_writes_no_telemetry_files(backend_name, tmp_path):
    onnx.save(build_toy_graph(), path := tmp_path / "graph.onnx")
    (home := tmp_path / "home").mkdir()
    script = f"""
import pathlib, sys
from rtiod_runtime.backends.factory import BackendConfig, open_graph
open_graph(pathlib.Path({str(path)!r}), BackendConfig({backend_name!r}, "fp32"))
assert not any(module for name, module in sys.modules.items() if name.startswith("openvino_telemetry"))
"""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("ORT_", "XDG_", "CI"))}
    subprocess.run([sys.executable, "-c", script], env=environment | {"HOME": str(home)}, check=True)
    assert [path for path in home.rglob("*") if path.is_file() and home / ".cache/rtiod" not in path.parents] == []
