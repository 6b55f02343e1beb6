"""Batched FP32 inference of one head, on the training device."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch.nn import functional

from rtiod.data.dataset import LabelledImage
from rtiod.models.boxes import xyxy_from_cxcywh
from rtiod.models.detector import DetectionModel, Head
from rtiod_runtime.backends import Queries
from rtiod_runtime.model_store.preprocessing import Preprocessing

_GPU_BATCH_PIXELS = 4 << 20


@torch.no_grad()
def predict_queries(
    model: DetectionModel, images: Sequence[LabelledImage], preprocessing: Preprocessing, head: Head | None = None
) -> Iterator[Queries]:
    """Yield each image's xyxy boxes in its pixels, scores and normalized features. `head` defaults to the newest."""
    head, device = head or model.newest_head, model.eval().mean.device
    input_size = np.tile((preprocessing.width, preprocessing.height), 2).astype(np.float32)
    batch_size = (
        max(1, _GPU_BATCH_PIXELS // (preprocessing.width * preprocessing.height)) if device.type == "cuda" else 1
    )
    for start in range(0, len(images), batch_size):
        chunk = images[start : start + batch_size]
        pixels = np.stack([preprocessing.prepare_input(image.read()) for image in chunk])
        inputs = model.read_input(torch.from_numpy(pixels).to(device))
        output = head.decoder.detect(model.encode(inputs, [head])[0], inputs, fixed_shapes=False)
        tensors = xyxy_from_cxcywh(output.boxes), output.scores, functional.normalize(output.features, dim=-1)
        arrays = (tensor.cpu().numpy() for tensor in tensors)
        for image, boxes, scores, features in zip(chunk, *arrays, strict=True):
            yield Queries(
                preprocessing.map_boxes_to_frame(boxes * input_size, image.width, image.height), scores, features
            )
