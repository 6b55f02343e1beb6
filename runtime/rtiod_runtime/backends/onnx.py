"""ONNX Runtime on the CPU."""

import platform
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
from onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidProtobuf

from rtiod_runtime.backends import INPUT_NAME, ExportBackend, Queries
from rtiod_runtime.backends.cache_directory import open_cache_directory
from rtiod_runtime.utils.cpu import read_cpu_features
from rtiod_runtime.utils.files import compute_digest, create_partial_path, replace_atomically

_ERROR_SEVERITY = 3


def create_session_options(threads: int) -> onnxruntime.SessionOptions:
    onnxruntime.disable_telemetry_events()
    # Execution providers log to the default logger, not to the session's.
    onnxruntime.set_default_logger_severity(_ERROR_SEVERITY)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = _ERROR_SEVERITY
    # Between frames, decoding and learning need the cores.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return options


def create_cpu_session(graph: bytes | Path, options: onnxruntime.SessionOptions) -> onnxruntime.InferenceSession:
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])


def fold_constants(path: Path) -> bytes:
    """Return the graph at `path` in standard operators, with its compressed external weights expanded inside it."""
    options = create_session_options(1)
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    with TemporaryDirectory() as directory:
        options.optimized_model_filepath = str(folded_path := Path(directory, path.name))
        create_cpu_session(path, options)
        return folded_path.read_bytes()


def _create_cached_session(graph: bytes, threads: int) -> onnxruntime.InferenceSession:
    """Reuse the optimised graph, which loads five times as fast. ONNX Runtime writes one, but has no cache for it."""
    if directory := open_cache_directory("onnxruntime"):
        key = compute_digest(
            f"{onnxruntime.__version__} {platform.node()} {sorted(read_cpu_features())}".encode() + graph
        )
        options, partial_path = create_session_options(threads), create_partial_path(directory)
        with suppress(OSError, Fail, InvalidProtobuf):  # the disk is full
            for path in directory.glob(f"{key}.*"):
                if path.suffix == f".{compute_digest(optimized := path.read_bytes())}":
                    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
                    return create_cpu_session(optimized, options)
            options.optimized_model_filepath = str(partial_path)
            session = create_cpu_session(graph, options)
            replace_atomically(partial_path, directory / f"{key}.{compute_digest(partial_path.read_bytes())}")
            return session
        partial_path.unlink(missing_ok=True)
    return create_cpu_session(graph, create_session_options(threads))


class OnnxBackend(ExportBackend):
    resizes = False

    def __init__(self, graph: bytes | Path, threads: int = 0, outputs: Sequence[str] = Queries._fields) -> None:
        """Each call uses `threads` threads; 0 means one per core. A graph with external weights needs a path."""
        if isinstance(graph, Path):
            self._session = create_cpu_session(graph, create_session_options(threads))
        else:
            self._session = _create_cached_session(graph, threads)
        self._outputs = list(outputs)
        self.input_shape = tuple(self._session.get_inputs()[0].shape[1:])
        self.warm_up(self.input_shape)

    def run(self, image: np.ndarray) -> list[np.ndarray]:
        return [output[0] for output in self._session.run(self._outputs, {INPUT_NAME: image[None]})]
