"""RT-DETRv2-R18 on the CPU, against transformers' with the same weights: a frame, and a training step.

python benchmarks/r18.py frames|training LABELS [--weights PekingU/rtdetr_v2_r18vd]
"""

import argparse
from collections.abc import Callable
from importlib import import_module
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch

from comparison import print_comparison
from hub_baseline import SIZE, export_baseline, load_model_pair, prepare_baseline_input
from rtiod.data.dataset import Dataset
from rtiod.data.formats import read_labels
from rtiod.data.mosaic import MosaicSampler, ObjectPool
from rtiod.diagnostics.baselines import create_transformers_step
from rtiod.models.weights import load_model
from rtiod.training.hardware import detect_hardware
from rtiod.training.trainer import Trainer
from rtiod_export.onnx_graph import export_onnx_graph
from rtiod_export.precision.int8 import measure_ranges
from rtiod_runtime.backends.factory import open_export
from rtiod_runtime.backends.onnx import onnxruntime
from rtiod_runtime.backends.openvino import openvino  # with its telemetry off
from rtiod_runtime.backends.selection import resolve_backend_config
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import ModelDirectory

quantization = import_module("onnxruntime.quantization")  # after rtiod has disabled the telemetry


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, frames: list[np.ndarray]) -> None:
        self._inputs = ({"pixels": prepare_baseline_input(frame)} for frame in frames)

    def get_next(self) -> dict[str, np.ndarray] | None:
        return next(self._inputs, None)


def create_runners(name: str, path: Path) -> dict[str, Callable[[np.ndarray], object]]:
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    compiled = openvino.Core().compile_model(path, "CPU")
    return {
        f"{name}, ONNX Runtime": lambda frame: session.run(None, {"pixels": prepare_baseline_input(frame)}),
        f"{name}, OpenVINO": lambda frame: compiled(prepare_baseline_input(frame)),
    }


def time_frames(baseline: torch.nn.Module, model: Path, dataset: Dataset) -> None:
    images = [image.read() for image in dataset.images[:8]]
    exported, quantized = (
        export_baseline(baseline, model.with_name("baseline.onnx")),
        model.with_name("baseline-int8.onnx"),
    )
    quantization.quant_pre_process(exported, quantized, skip_symbolic_shape=True)
    quantization.quantize_static(
        quantized,
        quantized,
        Calibration(images[:2]),
        op_types_to_quantize=["Conv"],
        per_channel=True,
        reduce_range=True,
        activation_type=quantization.QuantType.QUInt8,
    )
    # The graph of `calib int8`, without its accuracy check, which random weights cannot pass.
    version = ModelDirectory(model).read_version()
    network, preprocessing = load_model(version), version.manifest.preprocessing
    ranges = measure_ranges(network, map(preprocessing.prepare_input, images[:2]))
    manifest = version.manifest.model_copy(update={"int8_ranges": ranges})
    graph = export_onnx_graph(network, manifest, config := resolve_backend_config(manifest, "cpu")).SerializeToString()
    int8 = VersionDetector(model, backend=lambda version: open_export(graph, config, version.manifest))
    runners = {"rtiod int8": int8, "rtiod fp32": VersionDetector(model, backend="cpu")}
    others = create_runners("transformers with INT8 convolutions", quantized)
    print_comparison(runners, create_runners("transformers", exported), images, rounds=3, others=others)


def time_training(baseline: torch.nn.Module, model: Path, dataset: Dataset) -> None:
    """Forward, loss, backward and update, on the same batches, each with its own recipe."""
    version = ModelDirectory(model).read_version()
    network, hardware = load_model(version), detect_hardware()
    sampler = MosaicSampler([ObjectPool(dataset.images)], version.manifest.preprocessing, (SIZE, SIZE))
    trainer = Trainer(
        network, network.get_learning_rates(network.preset.base_learning_rates), sampler, hardware, seed=0
    )
    batches = [trainer.batches[step] for step in range(3)]
    runners = {"rtiod": lambda batch: trainer.take_step(batch).item()}
    print_comparison(runners, {"transformers": create_transformers_step(baseline, hardware)}, batches, rounds=2)


def main() -> None:
    cases = {"frames": time_frames, "training": time_training}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    parser.add_argument("labels", type=Path)
    parser.add_argument("--weights", default="r18", help="by default random ones")
    arguments = parser.parse_args()
    with TemporaryDirectory() as directory:
        cases[arguments.case](*load_model_pair(arguments.weights, Path(directory)), read_labels(arguments.labels))


if __name__ == "__main__":
    main()
