"""Compares each backend, running the starter, with torch on the CPU."""

import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from statistics import median

import cv2
import numpy as np

from rtiod.diagnostics.context import DiagnosticContext, open_unverified_graph, require_backend
from rtiod.diagnostics.timing import CheckResult, benchmark_interleaved
from rtiod.models.detector import DetectionModel
from rtiod.models.weights import TorchBackend, create_fused_model, load_model
from rtiod.versioning.export import export_version
from rtiod.versioning.verification import load_verification_frames
from rtiod_export.onnx_graph import export_onnx_graph
from rtiod_export.parity import FP16_TOLERANCE, STRICT_AGREEMENT, compute_agreement, get_tolerance, run_backend
from rtiod_runtime.backends import Backend
from rtiod_runtime.backends.factory import open_export, open_graph, open_version
from rtiod_runtime.backends.gpu.comparison import verify_rows
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.general_network import GENERAL_DIRECTORY
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig

_THREAD_COUNT = 4


def check_backend(config: BackendConfig, context: DiagnosticContext) -> Iterator[CheckResult]:
    require_backend(config)
    directory = context.open_model()
    export_version(directory, version := directory.read_version(), config)
    backend, frames = open_version(directory, version, config), context.load_frames()
    detail = _verify_agreement(load_model(version), backend, version, config)
    _verify_concurrent_calls(backend, frames)
    yield CheckResult(detail, {"a frame": median(benchmark_interleaved({"": backend}, frames, rounds=1)[""])})


def check_shared_batch(config: BackendConfig, context: DiagnosticContext) -> Iterator[CheckResult]:
    """Time `_THREAD_COUNT` cameras on one backend, with and without a shared batch."""
    require_backend(config)
    directory, frames = context.open_model(), context.load_frames()
    export_version(directory, version := directory.read_version(), config)
    single, batched = (open_version(directory, version, config, batch_size=size) for size in (1, _THREAD_COUNT))
    _verify_concurrent_calls(batched, frames)
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        runners = {
            "a frame, unbatched": lambda _: list(pool.map(single, frames)),
            "a frame, batched": lambda _: list(pool.map(batched, frames)),
        }
        times = benchmark_interleaved(runners, range(4), context.rounds)
    yield CheckResult(f"{_THREAD_COUNT} threads", {name: median(each) / len(frames) for name, each in times.items()})


def check_general_network(config: BackendConfig, context: DiagnosticContext) -> Iterator[CheckResult]:
    """Compare the packaged graph on the GPU with ONNX Runtime on the CPU."""
    require_backend(config)
    path = GENERAL_DIRECTORY / "512x288.onnx"
    backend, reference = open_graph(path, config), open_graph(path, BackendConfig("onnx", "fp32"))
    images = [cv2.resize(frame, (512, 288)) for frame in context.load_frames()]
    for image in images[:2]:
        verify_rows(reference.run(image), backend.run(image))
    times = benchmark_interleaved({"a frame": backend.run}, images, context.rounds)
    yield CheckResult("it matches the CPU", {name: median(each) for name, each in times.items()})


def check_refit(config: BackendConfig, context: DiagnosticContext) -> Iterator[CheckResult]:
    """Refit directly, since an export would rebuild the engine after a failed refit."""
    require_backend(config)
    from rtiod_export.tensorrt.refit import refit_engine

    directory = context.open_model()
    version = directory.read_version()
    plan, model = export_version(directory, version, config).read_bytes(), load_model(version)
    for key, tensor in model.state_dict().items():
        if "box_head" in key and tensor.shape == (4,):
            tensor += 0.2  # every box moves, so an engine with the old weights cannot pass
    graph, start_time = export_onnx_graph(model, version.manifest, config), time.perf_counter()
    plan = refit_engine(plan, graph)
    milliseconds = 1000 * (time.perf_counter() - start_time)
    detail = _verify_agreement(model, open_export(plan, config, version.manifest), version, config)
    yield CheckResult(detail, {"a refit": milliseconds})


def check_builtin_plugin(context: DiagnosticContext) -> Iterator[CheckResult]:
    """TensorRT's own attention plugin, which the DeepStream export uses."""
    require_backend(config := BackendConfig("tensorrt-plain", "fp16"))
    import tensorrt

    from rtiod_runtime.backends.gpu.engines import get_logger

    tensorrt.init_libnvinfer_plugins(get_logger(), "")
    model = load_model(version := context.open_model().read_version())
    graph = export_onnx_graph(model, version.manifest, config, builtin_plugin=True)
    yield CheckResult(_verify_agreement(model, open_unverified_graph(graph, config, version.manifest), version, config))


def _verify_agreement(model: DetectionModel, backend: Backend, version: Version, config: BackendConfig) -> str:
    frames, preprocessing = load_verification_frames(version), version.manifest.preprocessing
    expected = run_backend(TorchBackend(create_fused_model(model)), frames, preprocessing)
    agreement = compute_agreement(expected, run_backend(backend, frames, preprocessing), get_tolerance(config))
    if agreement < STRICT_AGREEMENT:
        raise RtiodError(f"it matches only {agreement:.0%} of torch's detections")
    return f"{agreement:.1%} of torch's detections"


def _verify_concurrent_calls(backend: Backend, frames: Sequence[np.ndarray]) -> None:
    """A CUDA graph that reads a stale buffer would give each frame another frame's result."""
    expected = list(map(backend, frames))
    with ThreadPoolExecutor(_THREAD_COUNT) as pool:
        if compute_agreement(expected, list(pool.map(backend, frames)), FP16_TOLERANCE) < STRICT_AGREEMENT:
            raise RtiodError("concurrent calls return other results than sequential calls")
