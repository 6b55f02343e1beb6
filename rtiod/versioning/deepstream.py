"""`rtiod export --format deepstream`: a version as a directory for trtexec and DeepStream."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from rtiod.models.weights import load_model
from rtiod.versioning.verification import ExportVerifier, load_verification_frames
from rtiod_export import deepstream
from rtiod_export.onnx_graph import export_onnx_graph
from rtiod_export.parity import MIN_AGREEMENT
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.postprocess import Postprocessor
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig, Precision
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.output_paths import FileKind, OutputGuard, match_prefix

_CONFIG = FileKind("a configuration from rtiod", (".txt",), match_prefix(deepstream.CONFIG_HEADING))


def export_for_deepstream(
    version: Version, precision: Precision, frames: Sequence[np.ndarray], output_directory: Path, guard: OutputGuard
) -> None:
    """Only TensorRT runs the attention plugin, so the graph is verified with standard operators in its place."""
    graph_path, labels_path, config_path = _claim_files(output_directory, guard)
    manifest, model, postprocessor = version.manifest, load_model(version), Postprocessor.from_version(version)
    config, frames = BackendConfig("onnx-symmetric", precision), [*frames, *load_verification_frames(version)]
    verifier = ExportVerifier(model, manifest, config, frames, MIN_AGREEMENT, postprocessor)
    verifier.verify(export_onnx_graph(model, manifest, config, postprocessor).SerializeToString())
    graph = export_onnx_graph(model, manifest, config, postprocessor, builtin_plugin=True)
    deepstream.adapt_graph(graph, manifest, postprocessor.max_detections)

    output_directory.mkdir(parents=True, exist_ok=True)
    write_atomically(config_path, deepstream.format_nvinfer_config(manifest, postprocessor).encode())
    write_atomically(labels_path, deepstream.format_labels(manifest).encode())
    write_atomically(graph_path, graph.SerializeToString())


def _claim_files(directory: Path, guard: OutputGuard) -> tuple[Path, Path, Path]:
    guard.claim_directory(directory)
    graph, labels, config = (directory / name for name in deepstream.FILENAMES)
    guard.claim(graph, FileKind("an ONNX graph", (".onnx",)))
    guard.claim(labels, FileKind("class names", (".txt",)))
    guard.claim(config, _CONFIG)
    # Any text could be a label file, so only the configuration beside it identifies an earlier export.
    if not config.exists() and (path := next(filter(Path.exists, (graph, labels)), None)):
        raise RtiodError(f"{path} exists and is not from an earlier export; write to another directory, or remove it")
    return graph, labels, config
