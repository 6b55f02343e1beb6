"""OpenVINO on the CPU. It fuses any activation into an INT8 convolution."""

import sys
from collections.abc import Sequence
from pathlib import Path
from threading import local

import numpy as np

from rtiod_runtime.backends import ExportBackend, Queries
from rtiod_runtime.backends.cache_directory import open_cache_directory
from rtiod_runtime.utils.cpu import count_usable_cores

# Importing OpenVINO sends telemetry to Intel, unless this package cannot be imported.
sys.modules["openvino_telemetry"] = None  # type: ignore[assignment]

import openvino  # noqa: E402


def compile_graph(graph: bytes | Path, threads: int) -> openvino.CompiledModel:
    core = openvino.Core()
    stream_count = max(1, count_usable_cores() // threads) if threads else 1
    properties = {
        "INFERENCE_PRECISION_HINT": "f32",  # bfloat16, the default on newer CPUs, moves boxes by pixels
        "NUM_STREAMS": str(stream_count),
        # Unpinned threads of one stream often wake on the same core. Single-thread streams must stay movable.
        "ENABLE_CPU_PINNING": stream_count == 1,
        "CACHE_DIR": str(open_cache_directory("openvino") or ""),
    }
    return core.compile_model(core.read_model(graph), "CPU", properties)


class OpenVinoBackend(ExportBackend):
    resizes = False

    def __init__(self, graph: bytes | Path, threads: int = 0, outputs: Sequence[str] = Queries._fields) -> None:
        """Each call uses `threads` threads; 0 means one per core. A graph with external weights needs a path."""
        self._model = compile_graph(graph, threads)
        self._thread_state, self._outputs = local(), outputs
        self.warm_up(tuple(self._model.input().shape)[1:])

    def run(self, image: np.ndarray) -> list[np.ndarray]:
        if not hasattr(self._thread_state, "request"):
            self._thread_state.request = self._model.create_infer_request()
        outputs = self._thread_state.request.infer([image[None]], share_inputs=True)
        return [outputs[name][0] for name in self._outputs]
