"""Stores the packaged encoder's tokens for augmented canvases, so that the decoder trains without the backbone.

python -m recipes.general.token_cache WORK TRAIN2017 CANVAS_COUNT

It resumes. A canvas takes 710 kB.
"""

from pathlib import Path

import numpy as np
import torch
import typer
from safetensors.torch import save
from torch import Tensor

from recipes.general.augmentation import CANVAS_SIDE, build_batch
from recipes.general.dataset import DeviceDataset
from recipes.general.decoder import select_queries
from recipes.general.prepare import VALIDATION_ID_DIVISOR
from recipes.general.teacher import LEARNED_WIDTH
from rtiod.models.boxes import cxcywh_from_xyxy
from rtiod.models.general_network import SIGN_CLASS, STRIDES, Candidates
from rtiod_runtime.inference.general_network import COCO_CLASSIFIERS, get_general_network
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.files import write_atomically

FILE_CANVAS_COUNT, FILE_IMAGE_COUNT = 32, 384
TOKEN_SCALE = 16  # tokens are stored as int8


def compute_image_probabilities(labels: dict[str, np.ndarray]) -> np.ndarray:
    """Repeat-factor sampling: an image's weight is the inverse square root of its rarest class's frequency."""
    class_weights, weights = np.bincount(labels["class_ids"]) ** -0.5, np.zeros(len(labels["image_ids"]))
    np.maximum.at(weights, labels["image_indices"], class_weights[labels["class_ids"]])
    weights *= labels["image_ids"] % VALIDATION_ID_DIVISOR != 0
    return weights / weights.sum()


def compute_logits(embeddings: Tensor) -> Tensor:
    """Apply the packaged classifier."""
    weight, bias = (torch.tensor(COCO_CLASSIFIERS[f"tokens.{name}"]) for name in ("weight", "bias"))
    return embeddings @ weight.T + bias


def quantize_tokens(tokens: Tensor) -> Tensor:
    return (tokens * TOKEN_SCALE).round().clamp(-127, 127).to(torch.int8)


def encode_canvases(images: Tensor) -> dict[str, Tensor]:
    """DINOv2's channels are stored for stride 16 only, since the other levels resample them."""
    network = get_general_network(BackendConfig("openvino", "int8"), torch.get_num_threads())
    features = [network.compute_features(image.numpy()) for image in (255 * images).round().byte().permute(0, 2, 3, 1)]
    xyxy = torch.from_numpy(np.stack([each.token_boxes for each in features]))
    tokens = Candidates(
        cxcywh_from_xyxy(xyxy), torch.from_numpy(np.stack([each.token_embeddings for each in features]))
    )
    queries = select_queries(tokens, compute_logits(tokens.embeddings)[..., :SIGN_CLASS])
    embeddings = quantize_tokens(tokens.embeddings)
    _, level16, _ = embeddings.split([(CANVAS_SIDE // stride) ** 2 for stride in STRIDES], 1)
    return {
        "learned": embeddings[..., :LEARNED_WIDTH],
        "semantic": level16[..., LEARNED_WIDTH:],
        "token_cxcywh": tokens.cxcywh,
        "query_cxcywh": queries.cxcywh,
        "query_embeddings": quantize_tokens(queries.embeddings),
    }


@torch.compiler.set_stance("force_eager")
def main(work_directory: Path, image_directory: Path, canvas_count: int) -> None:
    dataset, labels = DeviceDataset(work_directory, 0.94 * CANVAS_SIDE), dict(np.load(work_directory / "labels.npz"))
    probabilities = compute_image_probabilities(labels)
    (work_directory / "tokens").mkdir(exist_ok=True)
    for seed in range(canvas_count // FILE_CANVAS_COUNT):
        path = work_directory / f"tokens/{seed:05d}.safetensors"
        if path.exists():
            continue
        torch.manual_seed(seed)
        indices = np.random.default_rng(seed).choice(len(probabilities), FILE_IMAGE_COUNT, False, probabilities)
        files = [np.fromfile(image_directory / f"{each:012d}.jpg", np.uint8) for each in labels["image_ids"][indices]]
        dataset.remove_coco_images()
        dataset.append_coco_images(indices, files)
        batch = build_batch(dataset, FILE_CANVAS_COUNT)._asdict()
        tensors = encode_canvases(batch.pop("images")) | batch
        write_atomically(path, save({name: each.contiguous() for name, each in tensors.items()}))


if __name__ == "__main__":
    typer.run(main)
