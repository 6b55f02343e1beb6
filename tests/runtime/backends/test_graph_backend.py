"""The shared GPU frame path, on a fake device."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from fake_gpu import TOTAL_MEMORY, FakeSession, install_fake_gpu
from rtiod import RtiodError
from rtiod_runtime.backends import factory
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.gpu_device import find_gpu
from support import wait_until
from toy_graph import build_toy_graph, compute_toy_outputs, save_toy_graph

pytest.importorskip("cuda.bindings")
from rtiod_runtime.backends.gpu.graph_backend import CudaGraphBackend
from rtiod_runtime.backends.gpu.onnx_model import Fail, OnnxCudaModel

GRAPH, OUTPUTS = build_toy_graph().SerializeToString(), ["boxes", "embeddings"]
FRAMES = [np.full((50 * size, 90 * size, 3), 40 * size, np.uint8) for size in (1, 3, 2, 4)]
ONE_FRAME = {"upload": 1, "resize_frame": 1, "graph": 1, "download": 1, "synchronize": 1}


@pytest.fixture
def device(monkeypatch, tmp_path):
    return install_fake_gpu(monkeypatch, tmp_path / "cache")


@pytest.fixture(params=["onnxruntime", "tensorrt"])
def device_model(request, device):
    from rtiod_runtime.backends.gpu.tensorrt_model import TensorRtModel

    return (TensorRtModel if request.param == "tensorrt" else OnnxCudaModel)(GRAPH, OUTPUTS)


def assert_correct(outputs, frame):
    expected_outputs = compute_toy_outputs(Preprocessing(width=96, height=64).prepare_input(frame))
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-4)


def test_run_one_frame_costs_one_upload_graph_download_and_sync(device_model, device):
    backend = CudaGraphBackend(device_model)
    assert device.calls["graph"] == 1  # the warm-up
    backend.run(FRAMES[3])
    device.calls.clear()
    backend.run(FRAMES[1])
    assert device.calls == ONE_FRAME


def test_run_frames_of_any_size_returns_arrays_that_stay_valid(device_model):
    for outputs, frame in zip(list(map(CudaGraphBackend(device_model).run, FRAMES)), FRAMES, strict=True):
        assert_correct(outputs, frame)


@pytest.mark.parametrize(("batch_size", "launch_count"), [(1, 4), (3, 2), (4, 1)])
def test_run_concurrent_frames_share_launches(batch_size, launch_count, device_model, device):
    backend = CudaGraphBackend(device_model, batch_size=batch_size)
    device.calls.clear()
    with ThreadPoolExecutor(4) as pool, backend._lock:  # the GPU is busy until every frame waits
        futures = [pool.submit(backend.run, frame) for frame in FRAMES]
        wait_until(lambda: len(backend._pending) == 4)
    for future, frame in zip(futures, FRAMES, strict=True):
        assert_correct(future.result(), frame)
    assert device.calls["graph"] == device.calls["download"] == device.calls["synchronize"] == launch_count


def test_run_failed_batch_raises_in_every_caller(device):
    backend = CudaGraphBackend(OnnxCudaModel(GRAPH, OUTPUTS), batch_size=2)
    backend._launchers[2] = lambda: 1 / 0
    with ThreadPoolExecutor(2) as pool, backend._lock:
        futures = [pool.submit(backend.run, frame) for frame in FRAMES[:2]]
        wait_until(lambda: len(backend._pending) == 2)
    assert all("division by zero" in str(future.exception()) for future in futures)
    assert_correct(backend.run(FRAMES[0]), FRAMES[0])


def test_onnx_model_disables_tf32_and_cpu_nodes(device):
    OnnxCudaModel(GRAPH, OUTPUTS)
    assert device.session.provider_options.items() >= {("use_tf32", "0"), ("enable_cuda_graph", "1")}


def test_onnx_model_uncapturable_graph_runs_and_says_why(device, monkeypatch, capsys):
    initialize = FakeSession.__init__

    def reject_capture(self, *arguments):
        initialize(self, *arguments)
        if self.provider_options["enable_cuda_graph"] == "1":
            raise Fail("Memcpy nodes")

    monkeypatch.setattr(FakeSession, "__init__", reject_capture)
    backend = CudaGraphBackend(OnnxCudaModel(GRAPH, OUTPUTS))
    device.calls.clear()
    assert_correct(backend.run(FRAMES[0]), FRAMES[0])
    assert device.calls["synchronize"] == 2  # ONNX Runtime's own, which frees its staging buffers, and rtiod's
    assert "without a CUDA graph" in capsys.readouterr().err


@pytest.mark.skipif(bool(find_gpu()), reason="this machine has a GPU")
@pytest.mark.filterwarnings("ignore")
def test_onnx_model_real_provider_missing_raises(monkeypatch):
    monkeypatch.setattr("rtiod_runtime.backends.gpu.onnx_model.Stream", lambda: type("Stream", (), {"handle": 1}))
    with pytest.raises(RtiodError, match="cannot load CUDA"):
        OnnxCudaModel(GRAPH, OUTPUTS)


@pytest.mark.parametrize(("backend_name", "build_count"), [("tensorrt", 1), ("cuda", 0)])
def test_open_graph_gpu_config_runs_one_cuda_graph(backend_name, build_count, device, tmp_path):
    path = save_toy_graph(tmp_path)
    for _ in range(2):
        factory._graph_backends.clear()
        backend = factory.open_graph(path, BackendConfig(backend_name, "fp16"))
    device.calls.clear()
    assert_correct(backend.run(FRAMES[0]), FRAMES[0])
    assert device.calls == ONE_FRAME
    assert [build.limits for build in device.builds] == [{"WORKSPACE": TOTAL_MEMORY // 8}] * build_count


def test_open_graph_wrong_engine_is_built_once_and_never_used(device, tmp_path):
    def double_weights(graph, _refittable):
        (tensor,) = (each for each in graph.graph.initializer if each.name == "weights")
        tensor.raw_data = (2 * onnx.numpy_helper.to_array(tensor)).tobytes()

    device.corrupt_engine, path = double_weights, save_toy_graph(tmp_path)
    for _ in range(2):
        factory._graph_backends.clear()
        with pytest.raises(RtiodError, match="differ between the GPU and the CPU"):
            factory.open_graph(path, BackendConfig("tensorrt", "fp16"))
    assert len(device.builds) == 1


def test_open_graph_named_backend_missing_never_falls_back(device, monkeypatch, tmp_path):
    monkeypatch.setattr("onnxruntime.get_available_providers", lambda: ["CPUExecutionProvider"])
    with pytest.raises(RtiodError, match="needs onnxruntime-gpu"):
        factory.open_graph(save_toy_graph(tmp_path), BackendConfig("cuda", "fp16"))
