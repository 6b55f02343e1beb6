"""Opens backends. Each library is imported only when its backend is opened."""

from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from weakref import WeakValueDictionary

from rtiod_runtime.backends import Backend, ExportBackend, Queries
from rtiod_runtime.backends.tiered import COMPACT_OUTPUTS, TieredBackend, has_compact_variant
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.export_cache import ExportCache, compute_model_key
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.gpu_device import find_missing_requirement

_TORCH_BACKEND = "rtiod_export.torch_cuda.device_model"  # in the layer above, since it imports torch

# Versions that differ only in their classes share their backends, so that a hot reload loads nothing.
_version_backends: WeakValueDictionary[tuple[object, ...], Backend] = WeakValueDictionary()
_graph_backends: WeakValueDictionary[tuple[object, ...], ExportBackend] = WeakValueDictionary()


def open_version(
    directory: ModelDirectory, version: Version, config: BackendConfig, threads: int = 0, batch_size: int = 1
) -> Backend:
    """Open the network of `version`, exporting it first if the cache lacks it."""
    if missing := find_missing_requirement(config):
        raise RtiodError(missing)
    manifest = version.manifest
    key = (directory.path, compute_model_key(manifest), config, batch_size if config.on_gpu else threads)
    if (backend := _version_backends.get(key)) is None:
        export = ExportCache(directory, config).read_or_create(version)
        if has_compact_variant(manifest, config):
            compact_export = ExportCache(directory, config, "compact").read_or_create(version)
            compact = open_export(compact_export, config, manifest, threads, COMPACT_OUTPUTS, batch_size)
            backend = TieredBackend(compact, open_export(export, config, manifest))
        else:
            backend = open_export(export, config, manifest, threads, batch_size=batch_size)
        _version_backends[key] = backend
    return backend


def open_export(
    export: bytes,
    config: BackendConfig,
    manifest: Manifest,
    threads: int = 0,
    outputs: Sequence[str] = Queries._fields,
    batch_size: int = 1,
) -> ExportBackend:
    """Open an export in the format of `config`. `threads` applies to a CPU, and `batch_size` to a GPU."""
    if not config.on_gpu:
        return _open_on_cpu(export, config, threads, outputs)
    from rtiod_runtime.backends.gpu.graph_backend import CudaGraphBackend, loading_lock

    with loading_lock:
        if config.is_engine:
            from rtiod_runtime.backends.gpu.tensorrt_model import RefittableEngineBackend, TensorRtModel

            model = TensorRtModel(export, outputs)
            if "embeddings" in outputs:
                return RefittableEngineBackend(model, manifest, batch_size)
        elif config.format.library == "torch":
            model = resolve_name(f"{_TORCH_BACKEND}:load_device_model")(export, manifest, config.precision, outputs)
        else:
            from rtiod_runtime.backends.gpu.onnx_model import OnnxCudaModel

            model = OnnxCudaModel(export, outputs)  # type: ignore[assignment]
        return CudaGraphBackend(model, manifest.preprocessing, batch_size)


def open_graph(
    path: Path, config: BackendConfig, threads: int = 0, outputs: Sequence[str] = ("boxes", "embeddings")
) -> ExportBackend:
    """Open a packaged ONNX graph with static shapes on the device of `config`, without an export."""
    key = (path, config, 0 if config.on_gpu else threads, tuple(outputs))
    if (backend := _graph_backends.get(key)) is None:
        if config.on_gpu:
            backend = _open_graph_on_gpu(path, config, outputs)
        else:
            backend = _open_on_cpu(path, config, threads, outputs)
        _graph_backends[key] = backend
    return backend


def _open_on_cpu(graph: bytes | Path, config: BackendConfig, threads: int, outputs: Sequence[str]) -> ExportBackend:
    if config.format.library == "openvino":
        from rtiod_runtime.backends.openvino import OpenVinoBackend

        return OpenVinoBackend(graph, threads, outputs)
    from rtiod_runtime.backends.onnx import OnnxBackend

    return OnnxBackend(graph, threads, outputs)


def _open_graph_on_gpu(path: Path, config: BackendConfig, outputs: Sequence[str]) -> ExportBackend:
    if missing := find_missing_requirement(config):
        raise RtiodError(missing)
    from rtiod_runtime.backends.gpu.comparison import verify_against_cpu
    from rtiod_runtime.backends.gpu.graph_backend import CudaGraphBackend, DeviceModel, loading_lock

    model: DeviceModel
    with loading_lock:
        if config.is_engine:
            from rtiod_runtime.backends.gpu.packaged_engine import read_or_build_engine
            from rtiod_runtime.backends.gpu.tensorrt_model import TensorRtModel

            model = TensorRtModel(read_or_build_engine(path), outputs)
        elif config.format.library == "torch":
            model = resolve_name(f"{_TORCH_BACKEND}:load_packaged_model")(path, config.precision, outputs)
        else:
            from rtiod_runtime.backends.gpu.onnx_model import OnnxCudaModel

            model = OnnxCudaModel(path, outputs)
        backend = CudaGraphBackend(model)
    verify_against_cpu(backend, path, outputs)
    return backend
