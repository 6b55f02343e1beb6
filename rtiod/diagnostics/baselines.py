"""Baseline detectors for benchmarks. Their weights are random, which does not change their latency."""

import copy
import os
from collections.abc import Callable

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.training.batches import Batch
from rtiod.training.hardware import Hardware
from rtiod_export.onnx_graph import trace_module
from rtiod_runtime.model_store.preprocessing import Preprocessing

OUTPUT_NAME = "detections"
COCO_CLASS_COUNT = 80
_DETECTION_COUNT = 300
BACKBONE_SETTINGS = {"r18": {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512]}, "r50": {}}
MODEL_SETTINGS = {
    "r18": {"encoder_in_channels": [128, 256, 512], "hidden_expansion": 0.5, "decoder_layers": 3},
    "r50": {},
}


def build_transformers_rtdetr(preset: str) -> nn.Module:
    import transformers

    backbone = transformers.RTDetrResNetConfig(out_indices=[2, 3, 4], **BACKBONE_SETTINGS[preset])
    config = transformers.RTDetrV2Config(
        backbone_config=backbone, num_labels=COCO_CLASS_COUNT, **MODEL_SETTINGS[preset]
    )
    return transformers.RTDetrV2ForObjectDetection(config).eval()


class WithPostprocessing(nn.Module):
    """transformers' model with its postprocessing inside, which is its fastest form. The output is [1, K, 6]."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, pixels: Tensor) -> Tensor:
        outputs = self.model(pixel_values=pixels)
        classes = int(outputs.logits.shape[-1])
        scores, index = outputs.logits[0].sigmoid().flatten().topk(_DETECTION_COUNT)
        columns = outputs.pred_boxes[0][index // classes], scores[:, None], (index % classes).to(scores.dtype)[:, None]
        return torch.cat(columns, 1)[None]


def build_yolo26n() -> nn.Module:
    """Return the end-to-end form, which needs no NMS. The output is [1, K, 6]."""
    os.environ["YOLO_OFFLINE"] = "true"  # importing it otherwise contacts the network
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel("yolo26n.yaml", verbose=False).eval()
    head = model.model[-1]
    head.export, head.format, model.end2end = True, "onnx", True
    return model.fuse(verbose=False)


def create_torch_runner(
    baseline: nn.Module, preprocessing: Preprocessing, device: str, dtype: torch.dtype, compiled: bool
) -> Callable[[np.ndarray], Tensor]:
    """Return a function from a frame to detections on the host. The frame is resized on the device, as rtiod's is."""
    module = copy.deepcopy(baseline).to(device, dtype, memory_format=torch.channels_last)  # type: ignore[call-overload]
    if compiled:
        module = torch.compile(module, mode="reduce-overhead")

    @torch.inference_mode()
    def run(frame: np.ndarray) -> Tensor:
        pixels = _normalize_to_rgb(torch.from_numpy(frame).to(device)[None])
        resized = functional.interpolate(pixels, (preprocessing.height, preprocessing.width), mode="bilinear")
        return module(resized.to(dtype)).cpu()

    return run


class WithUint8Input(nn.Module):
    """Gives a baseline the interface of rtiod's models: uint8 BGR [B, H, W, 3] in, a tuple out."""

    def __init__(self, baseline: nn.Module) -> None:
        super().__init__()
        self.baseline = baseline

    def forward(self, images: Tensor) -> tuple[Tensor]:
        return (self.baseline(_normalize_to_rgb(images)),)


def export_baseline(baseline: nn.Module, preprocessing: Preprocessing, half: bool) -> onnx.ModelProto:
    """Return the baseline's unmodified export, with rtiod's input, so that the same backends run it."""
    from onnxruntime.transformers.float16 import convert_float_to_float16
    from onnxruntime.transformers.onnx_model import OnnxModel

    graph = trace_module(WithUint8Input(baseline), preprocessing, [OUTPUT_NAME])
    if not half:
        return graph
    # TensorRT 11 has no FP16 flag, so ONNX Runtime's tool converts the graph. It appends its casts out of order.
    (converted := OnnxModel(convert_float_to_float16(graph, keep_io_types=True))).topological_sort()
    return converted.model


def create_transformers_step(model: nn.Module, hardware: Hardware) -> Callable[[Batch], float]:
    """Return a training step that updates every weight, by RT-DETR's published recipe."""
    model.to(hardware.device).train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def step(batch: Batch) -> float:
        targets = batch.targets
        labels = [
            {"class_labels": classes[:count], "boxes": boxes[:count]}
            for boxes, classes, count in zip(
                targets.boxes, targets.labels, targets.present.sum(1).tolist(), strict=True
            )
        ]
        with hardware.autocast():
            loss = model(pixel_values=_normalize_to_rgb(batch.images).contiguous(), labels=labels).loss
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        return loss.item()

    return step


def _normalize_to_rgb(images: Tensor) -> Tensor:
    """Convert uint8 BGR [B, H, W, 3] to RGB [B, 3, H, W] in 0..1."""
    return images.float().flip(-1).permute(0, 3, 1, 2) / 255
