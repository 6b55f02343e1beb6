"""Exports a version into the model directory's cache. Only verified exports enter the cache."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from pathlib import Path

import numpy as np
import onnx

from rtiod.models.detector import DetectionModel
from rtiod.models.weights import load_model, serialize_weights
from rtiod.versioning.probes import build_probe_inputs
from rtiod.versioning.verification import ExportMismatchError, ExportVerifier, load_verification_frames
from rtiod_export.onnx_graph import export_onnx_graph
from rtiod_export.parity import MIN_AGREEMENT, STRICT_AGREEMENT
from rtiod_export.precision.int8 import exclude_layers, measure_ranges
from rtiod_runtime.backends.selection import resolve_backend_config
from rtiod_runtime.backends.tiered import has_compact_variant
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.postprocess import Postprocessor
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.export_cache import ExportCache
from rtiod_runtime.model_store.manifest import Manifest, Ranges
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.gpu_device import find_missing_requirement
from rtiod_runtime.utils.progress import console


def export_version(
    directory: ModelDirectory,
    version: Version,
    config: BackendConfig,
    frames: Sequence[np.ndarray] = (),
    standalone: bool = False,
) -> Path:
    """Return the cached export, creating it on a miss. A cached export is verified again if `frames` are given.

    A `standalone` export includes the postprocessing, for other programs.
    """
    if missing := find_missing_requirement(config):
        raise RtiodError(missing)
    manifest = version.manifest
    caches = [ExportCache(directory, config, "standalone" if standalone else "served")]
    if not standalone and has_compact_variant(manifest, config):
        caches.append(ExportCache(directory, config, "compact"))
    paths = [cache.find(manifest) for cache in caches]
    if frames or not all(paths):
        model, postprocessor = load_model(version), Postprocessor.from_version(version) if standalone else None
        if config.on_gpu:
            frames = [*frames, *load_verification_frames(version)]
        else:
            frames = [*frames, *build_probe_inputs(version.path, manifest.preprocessing)]
        verifier = ExportVerifier(model, manifest, config, frames, MIN_AGREEMENT, postprocessor)
        for index, (cache, path) in enumerate(zip(caches, paths, strict=True)):
            if path:
                verifier.verify(path.read_bytes(), cache.variant == "compact")
            else:
                paths[index] = _create_export(model, manifest, cache, verifier, postprocessor)
    caches[0].get_failure_record(manifest).clear()
    assert paths[0]
    return paths[0]


def report_omitted_classes(version: Version) -> None:
    """Print the classes that a standalone export never detects, since the general network serves them."""
    postprocessor = Postprocessor.from_version(version)
    if not postprocessor.uses_queries.any():
        raise RtiodError("the general network serves every class of this model, and an export cannot include it")
    if names := list(compress(postprocessor.names, ~postprocessor.uses_queries)):
        console.print(
            f"The export omits the general network, so it never detects: {', '.join(names)}. "
            "`rtiod detect`, `rtiod serve` and the Python API detect them."
        )


def export_new_network(
    directory: ModelDirectory,
    model: DetectionModel,
    manifest: Manifest,
    inputs: Sequence[np.ndarray],
    probes: Sequence[np.ndarray],
    frozen_ranges: Ranges,
) -> Manifest:
    """Cache the fastest CPU graph that agrees with torch, and return the manifest that describes it.

    INT8 ranges are measured on `inputs`; without any, the graph is FP32. `frozen_ranges` are those of an unchanged
    backbone and base head, and still apply if a new branch fails in INT8. The manifest's own ranges are only
    widened, since `inputs` may lack the objects that they were measured on.
    """
    note, previous_ranges, manifest = None, manifest.int8_ranges, manifest.model_copy(update={"int8_ranges": {}})
    if inputs:
        inputs = [*inputs, *probes]
        ranges = exclude_layers(measure_ranges(model, inputs), manifest.float_layers)
        for name in ranges.keys() & previous_ranges.keys():
            ranges[name] = (
                min(ranges[name][0], previous_ranges[name][0]),
                max(ranges[name][1], previous_ranges[name][1]),
            )
        attempts = [ranges]
        if frozen_ranges:
            attempts = [exclude_layers(ranges, ("backbone", "base", "embedder")) | frozen_ranges, frozen_ranges]
        for ranges in attempts:
            quantized = manifest.model_copy(update={"int8_ranges": ranges, "precision_note": note})
            cache = ExportCache(directory, resolve_backend_config(quantized, "cpu", "int8"))
            try:
                create_verified_export(model, quantized, cache, inputs, STRICT_AGREEMENT)
                return quantized
            except ExportMismatchError as mismatch:
                scope = "this version" if ranges is attempts[-1] else "the branch"
                note = (
                    f"INT8 matched only {mismatch.agreement:.0%} of torch's detections, so {scope} runs as FP32, "
                    "which is slower; `rtiod calib int8` can restore it."
                )
                console.print(note)
    create_verified_export(model, manifest, ExportCache(directory, BackendConfig("onnx", "fp32")), probes)
    serving = None if manifest.serving and manifest.serving.precision == "int8" else manifest.serving
    return manifest.model_copy(update={"serving": serving, "precision_note": note})


def create_verified_export(
    model: DetectionModel,
    manifest: Manifest,
    cache: ExportCache,
    frames: Sequence[np.ndarray],
    min_agreement: float = MIN_AGREEMENT,
) -> Path:
    """Export a model that has no version yet, verify it on `frames` and store it in `cache`."""
    return _create_export(model, manifest, cache, ExportVerifier(model, manifest, cache.config, frames, min_agreement))


def _create_export(
    model: DetectionModel,
    manifest: Manifest,
    cache: ExportCache,
    verifier: ExportVerifier,
    postprocessor: Postprocessor | None = None,
) -> Path:
    config, compact = cache.config, cache.variant == "compact"
    verify = partial(verifier.verify, compact=compact)
    if config.format.library == "torch":
        return cache.store(manifest, verify(serialize_weights(model)))
    graph = export_onnx_graph(model, manifest, config, postprocessor, compact=compact)
    if config.is_engine:
        return _create_engine(graph, manifest, cache, verify)
    return cache.store(manifest, verify(graph.SerializeToString()))


def _create_engine(
    graph: onnx.ModelProto, manifest: Manifest, cache: ExportCache, verify: Callable[[bytes], bytes]
) -> Path:
    """Refit a cached engine with the same refit key if there is one; otherwise build one."""
    from rtiod_export.tensorrt.refit import RefitError, compute_refit_key, refit_engine
    from rtiod_runtime.backends.gpu.engines import build_engine

    refit_key = compute_refit_key(graph)
    if source_path := cache.find_refittable(refit_key):
        try:
            return cache.store(manifest, verify(refit_engine(source_path.read_bytes(), graph)), refit_key)
        except (RefitError, ExportMismatchError) as error:
            console.print(f"Rebuilding the engine, since refitting failed: {error}.")
    if cache.variant != "standalone":
        try:
            return cache.store(manifest, verify(build_engine(graph.SerializeToString(), refittable=True)), refit_key)
        except ExportMismatchError as error:  # TensorRT 11.3 can drop biases from a refittable engine
            console.print(f"Building an engine that cannot be refitted, since {error}.")
    return cache.store(manifest, verify(build_engine(graph.SerializeToString())))
