"""Frame latency on the CPU: rtiod against YOLO26n, interleaved on the same frames.

python benchmarks/speed.py IMAGE_DIRECTORY --model DIR [--model DIR ...] [--yolo yolo26n.onnx]

The baseline is an end-to-end export, which needs no NMS; by default one at 1024×608 with random weights, which needs
`pip install ultralytics`. NNCF (`pip install nncf`) quantizes it.
"""

import argparse
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

import cv2
import numpy as np
import torch

from comparison import print_comparison
from rtiod import Detector
from rtiod.diagnostics.baselines import build_yolo26n
from rtiod_runtime.backends.onnx import onnxruntime
from rtiod_runtime.backends.openvino import openvino  # with its telemetry off
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.images import list_images, read_image

FRAMES, ROUNDS = 20, 5


def export_yolo(path: Path) -> Path:
    example = (torch.zeros(1, 3, 608, 1024),)
    torch.onnx.export(build_yolo26n(), example, path, input_names=["images"], opset_version=17, dynamo=False)
    return path


def create_yolo_runners(path: Path, frames: list[np.ndarray]) -> dict[str, Callable[[np.ndarray], object]]:
    """Return runners with the least pre- and post-processing that such a model needs."""
    session = onnxruntime.InferenceSession(path, providers=["CPUExecutionProvider"])
    compiled = openvino.Core().compile_model(path, "CPU", {"PERFORMANCE_HINT": "LATENCY"})
    _, _, height, width = session.get_inputs()[0].shape
    letterbox = Preprocessing(width=width, height=height)

    def create_blob(frame: np.ndarray) -> np.ndarray:
        return cv2.dnn.blobFromImage(letterbox.prepare_input(frame), 1 / 255, swapRB=True)

    import nncf  # after OpenVINO's telemetry is disabled, since it uses the same package

    core, samples = openvino.Core(), nncf.Dataset(frames, create_blob)
    quantized = nncf.quantize(core.read_model(path), samples, preset=nncf.QuantizationPreset.MIXED, subset_size=8)
    int8 = core.compile_model(quantized, "CPU", {"PERFORMANCE_HINT": "LATENCY"})

    def detect(run: Callable[[np.ndarray], np.ndarray], frame: np.ndarray) -> np.ndarray:
        rows = run(create_blob(frame))[0]
        return letterbox.map_boxes_to_frame(rows[rows[:, 4] > 0.5, :4], frame.shape[1], frame.shape[0])

    return {
        f"{path.stem}, ONNX Runtime": lambda frame: detect(lambda blob: session.run(None, {"images": blob})[0], frame),
        f"{path.stem}, OpenVINO": lambda frame: detect(lambda blob: compiled(blob)[0], frame),
        f"{path.stem}, OpenVINO in INT8": lambda frame: detect(lambda blob: int8(blob)[0], frame),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--model", type=Path, action="append", required=True)
    parser.add_argument("--yolo", type=Path)
    arguments = parser.parse_args()
    frames = [read_image(path) for path in list_images(arguments.images)[:FRAMES]]
    runners = {f"rtiod {model.name}": Detector(model, backend="cpu") for model in arguments.model}
    with TemporaryDirectory() as directory:
        yolo_path = arguments.yolo or export_yolo(Path(directory, "yolo26n.onnx"))
        print_comparison(runners, create_yolo_runners(yolo_path, frames), frames, ROUNDS)


if __name__ == "__main__":
    main()
