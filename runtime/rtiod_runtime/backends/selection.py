"""Resolves a backend's name to a configuration; `auto` selects by measured latency."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Literal, NamedTuple, get_args

from rtiod_runtime.backends import Backend
from rtiod_runtime.backends.benchmark import get_latency
from rtiod_runtime.backends.factory import open_version
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.export_cache import ExportCache
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils import gpu_device
from rtiod_runtime.utils.backend_config import EXPORT_FORMATS, BackendChoice, BackendConfig, Format, Precision
from rtiod_runtime.utils.cpu import read_cpu_features

# The first configuration of each library that passes verification is measured.
# INT8 gains little on a GPU and can cost accuracy, so it runs there only on request.
_GPU_CANDIDATES = (
    (BackendConfig("tensorrt", "fp16"), BackendConfig("tensorrt-plain", "fp16"), BackendConfig("tensorrt", "fp32")),
    (BackendConfig("torch-cuda", "fp16"), BackendConfig("torch-cuda", "fp32")),
    (BackendConfig("cuda", "fp16"), BackendConfig("cuda", "fp32")),
)


class BackendSelection(NamedTuple):
    backend: Backend
    config: BackendConfig
    reasons: list[str]  # why `auto` could not use other configurations


def resolve_backend_config(
    manifest: Manifest, backend: Format | Literal["cpu"], precision: Precision | None = None
) -> BackendConfig:
    """Apply the default precision, and resolve "cpu" to the faster CPU library for this network."""
    if precision not in (None, *get_args(Precision)):
        raise RtiodError(f"there is no precision {precision!r}; choose from {', '.join(get_args(Precision))}")
    if backend != "cpu" and precision and precision not in EXPORT_FORMATS[backend].precisions:
        raise RtiodError(f"the {backend} backend gains nothing from {precision.upper()}; use --precision fp16")
    if (saved := manifest.serving) and (saved.backend == backend or (backend == "cpu" and _runs_on_this_cpu(saved))):
        return BackendConfig(saved.backend, precision or saved.precision)
    if backend != "cpu" and EXPORT_FORMATS[backend].on_gpu:
        return BackendConfig(backend, precision or "fp16")
    precision = precision or ("int8" if manifest.int8_ranges else "fp32")
    if backend == "cpu":
        preferred = BackendConfig("openvino" if _has_avx2_without_vnni() else manifest.int8_backend, precision)
        backend = preferred.backend if precision == "int8" and _runs_on_this_cpu(preferred) else "onnx"
    return BackendConfig(backend, precision)


def select_backend(
    directory: ModelDirectory,
    version: Version,
    name: BackendChoice,
    precision: Precision | None,
    threads: int,
    batch_size: int = 1,
) -> BackendSelection:
    """Open a warmed-up backend. Only `auto` falls back. Up to `batch_size` concurrent calls share a GPU batch."""
    if name not in get_args(BackendChoice):
        raise RtiodError(f"there is no backend {name!r}; choose from {', '.join(get_args(BackendChoice))}")
    final_config = resolve_backend_config(version.manifest, "cpu" if name == "auto" else name, precision)
    reasons: dict[str, None] = {}
    for config in _rank_configs(directory, version, precision, final_config, reasons) if name == "auto" else ():
        if not config.on_gpu:
            break
        try:
            return BackendSelection(open_version(directory, version, config, threads, batch_size), config, [*reasons])
        except (RtiodError, RuntimeError) as error:  # torch raises RuntimeError when the GPU's memory is full
            reasons[f"{config}: {error}"] = None
    backend = open_version(directory, version, final_config, threads, batch_size)
    return BackendSelection(backend, final_config, [*reasons])


def _rank_configs(
    directory: ModelDirectory,
    version: Version,
    precision: Precision | None,
    cpu_config: BackendConfig,
    reasons: dict[str, None],
) -> Iterator[BackendConfig]:
    """Yield the configuration that `calib latency` saved, then the others by latency. Failures go to `reasons`."""
    if saved := version.manifest.serving:
        yield from _apply_precision([saved], precision)
    if not gpu_device.find_gpu() and not gpu_device.get_gpu_error():
        return  # on a machine without a GPU, the CPU needs no explanation
    latencies = {}
    for candidates in _GPU_CANDIDATES:
        for config in _apply_precision(list(candidates), precision):
            if missing := gpu_device.find_missing_requirement(config):
                reasons[missing] = None
                break
            try:
                latencies[config] = get_latency(directory, version, config)
                break
            except RtiodError as error:
                reasons[f"{config}: {error}"] = None
    # A machine that serves on its GPU need not export for its CPU.
    if latencies and ExportCache(directory, cpu_config).find(version.manifest):
        with suppress(RtiodError):  # the CPU is the final fallback in any case
            latencies[cpu_config] = get_latency(directory, version, cpu_config)
    yield from sorted(latencies, key=latencies.__getitem__)


def _apply_precision(configs: list[BackendConfig], precision: Precision | None) -> list[BackendConfig]:
    overridden = dict.fromkeys(BackendConfig(config.backend, precision or config.precision) for config in configs)
    return [config for config in overridden if config.precision in config.format.precisions]


def _has_avx2_without_vnni() -> bool:
    """On such a CPU, OpenVINO's integer kernels are the faster for every network."""
    return "avx2" in read_cpu_features() and not read_cpu_features() & {"avx_vnni", "avx512_vnni"}


def _runs_on_this_cpu(config: BackendConfig) -> bool:
    return not config.on_gpu and not gpu_device.find_missing_requirement(config)
