"""Builds the background bank: the negatives and the whitening against which every taught object is fitted.

python -m recipes.general.background COCO_TRAIN2017_DIRECTORY COCO_TRAIN_LABELS_NPZ

Run it after training the general network, but not after another export of one checkpoint: payloads are expressed in
the bank's whitened coordinates, so a new bank refuses every stored payload.
"""

import hashlib
from pathlib import Path

import cv2
import numpy as np
import typer
from safetensors.numpy import save_file

from rtiod_runtime.inference.general_network import (
    COCO_CLASSIFIERS,
    OBJECTNESS_ROW,
    get_general_network,
)
from rtiod_runtime.inference.token_samples import BANK_PATH, BackgroundBank, encode_samples
from rtiod_runtime.utils.backend_config import BackendConfig

VALIDATION_MODULUS = 24  # image ids divisible by it are held out
SHRINKAGE = 0.3  # added to each eigenvalue of the covariance, as a fraction of their mean


def main(image_directory: Path, labels_path: Path, image_count: int = 400, sample_count: int = 16_000) -> None:
    labels, rng = np.load(labels_path), np.random.default_rng(0)
    image_ids, sizes = labels["image_ids"], labels["sizes"]
    network = get_general_network(BackendConfig("onnx", "fp32"), 1)
    objectness = COCO_CLASSIFIERS["tokens.weight"][OBJECTNESS_ROW]
    tokens = []
    for row in rng.choice(np.flatnonzero(image_ids % VALIDATION_MODULUS), image_count, replace=False):
        image = cv2.imread(str(image_directory / f"{image_ids[row]:012d}.jpg"))
        features = network.compute_features(cv2.resize(image, sizes[row].tolist()))
        ranking = np.argsort(-features.token_embeddings @ objectness)
        # Half of the samples come from the top 6% by objectness.
        indices = ranking[(len(ranking) * rng.random(sample_count // image_count) ** 4).astype(int)]
        tokens.append(features.select_tokens(indices))
    stacked, boxes, anchors = map(np.concatenate, zip(*tokens, strict=True))
    mean = stacked.mean(0)
    variances, axes = np.linalg.eigh(np.cov(stacked.T))
    # ZCA, which gives all components a similar variance for quantization.
    whitening = axes / np.sqrt(variances + SHRINKAGE * variances.mean()) @ axes.T
    whitening = np.ascontiguousarray(whitening / ((stacked - mean) @ whitening).std(), np.float32)
    network_id = hashlib.sha256(whitening.tobytes()).digest()[:8]
    bank = BackgroundBank(network_id, mean, whitening, np.zeros(0))
    samples = encode_samples(bank.build_inputs(stacked, boxes, anchors))
    as_bytes = {"network_id": network_id, "samples": samples.tobytes()}
    tensors = {name: np.frombuffer(content, np.uint8) for name, content in as_bytes.items()}
    save_file({"mean": mean, "whitening": whitening, **tensors}, BANK_PATH)
    BANK_PATH.chmod(0o644)


if __name__ == "__main__":
    typer.run(main)
