"""Classifier inputs from the general network's tokens, their stored form, and the packaged background bank."""

from functools import cache
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

from rtiod_runtime.inference.general_network import (
    COCO_CLASSIFIERS,
    EMBEDDING_WIDTH,
    GENERAL_DIRECTORY,
    OBJECTNESS_ROW,
    Features,
    encode_boxes,
)

BANK_PATH = GENERAL_DIRECTORY / "background.safetensors"
# An input is the whitened embedding with a root mean square of 1, then these columns, then a constant 1.
DELTA_COLUMNS = slice(EMBEDDING_WIDTH, EMBEDDING_WIDTH + 4)  # the token's own box, relative to its anchor
LEVEL_COLUMN = EMBEDDING_WIDTH + 4  # its pyramid level: -1, 0 or 1
OBJECTNESS_COLUMN = EMBEDDING_WIDTH + 5  # its objectness logit, relative to the bank's mean
INPUT_WIDTH = EMBEDDING_WIDTH + 7

_MAX_CODE, _CODE_STEP = 15, 0.335  # the optimal uniform 4-bit quantizer for a standard normal distribution
SAMPLE_DTYPE = np.dtype(
    [
        ("codes", "u1", EMBEDDING_WIDTH // 2),
        ("extras", "<f2", INPUT_WIDTH - EMBEDDING_WIDTH - 1),
        ("target", "<f2"),  # the score to learn: an IoU for a positive, and 0 for a negative
        ("residual", "<f2", 4),  # of a positive: its object's deltas minus those of the token's own box
        ("weight", "<f2"),
    ]
)


class BackgroundBank(NamedTuple):
    network_id: bytes  # identifies the embedding space: the checkpoint and this whitening
    mean: np.ndarray  # [D]
    whitening: np.ndarray  # [D, D]; a typical whitened embedding has a root mean square of 1
    samples: np.ndarray  # [N] SAMPLE_DTYPE, from COCO's training images

    def whiten_embeddings(self, embeddings: np.ndarray) -> np.ndarray:
        """Return unit vectors [N, D]."""
        whitened = (embeddings - self.mean) @ self.whitening
        return whitened / np.linalg.norm(whitened, axis=1, keepdims=True).clip(1e-6)

    def build_inputs(self, embeddings: np.ndarray, xyxy: np.ndarray, anchors: np.ndarray) -> np.ndarray:
        """Return the classifier inputs [N, INPUT_WIDTH] of the result of `Features.select_tokens`."""
        inputs = np.ones((len(embeddings), INPUT_WIDTH), np.float32)
        inputs[:, :EMBEDDING_WIDTH] = self.whiten_embeddings(embeddings) * EMBEDDING_WIDTH**0.5
        inputs[:, DELTA_COLUMNS] = encode_boxes(xyxy, anchors).clip(-4, 4)
        inputs[:, LEVEL_COLUMN] = np.log2(anchors[:, 2] / 64)
        inputs[:, OBJECTNESS_COLUMN] = (embeddings - self.mean) @ _get_objectness_weights()
        return inputs

    def fold_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Approximate `weights` [C, INPUT_WIDTH] on inputs by weights [C, D] and biases [C] on raw embeddings."""
        folded = weights[:, :EMBEDDING_WIDTH] @ self.whitening.T
        folded += weights[:, OBJECTNESS_COLUMN, None] * _get_objectness_weights()
        return folded, weights[:, -1] - folded @ self.mean


def _get_objectness_weights() -> np.ndarray:
    return COCO_CLASSIFIERS["tokens.weight"][OBJECTNESS_ROW]


@cache
def load_background_bank() -> BackgroundBank:
    tensors = load_file(BANK_PATH)
    samples = np.frombuffer(tensors["samples"], SAMPLE_DTYPE)
    return BackgroundBank(tensors["network_id"].tobytes(), tensors["mean"], tensors["whitening"], samples)


@cache
def load_background_inputs() -> np.ndarray:
    return decode_samples(load_background_bank().samples)


def compute_descriptors(features: Features, xyxy: np.ndarray) -> np.ndarray:
    """Return a unit vector [N, D] that describes the content of each box, in input pixels."""
    return load_background_bank().whiten_embeddings(features.pool_tokens(xyxy))


def encode_samples(inputs: np.ndarray) -> np.ndarray:
    """Quantize `inputs` [N, INPUT_WIDTH] to negative samples [N] of weight 1."""
    samples = np.zeros(len(inputs), SAMPLE_DTYPE)
    codes = (inputs[:, :EMBEDDING_WIDTH] / _CODE_STEP + _MAX_CODE / 2).round().clip(0, _MAX_CODE).astype(np.uint8)
    samples["codes"] = codes[:, ::2] << 4 | codes[:, 1::2]
    samples["extras"], samples["weight"] = inputs[:, EMBEDDING_WIDTH:-1], 1
    return samples


def decode_samples(samples: np.ndarray) -> np.ndarray:
    """Return the inputs [N, INPUT_WIDTH] of `samples`."""
    inputs = np.ones((len(samples), INPUT_WIDTH), np.float32)
    codes = np.stack((samples["codes"] >> 4, samples["codes"] & _MAX_CODE), 2).reshape(-1, EMBEDDING_WIDTH)
    inputs[:, :EMBEDDING_WIDTH] = (codes.astype(np.float32) - _MAX_CODE / 2) * _CODE_STEP
    inputs[:, EMBEDDING_WIDTH:-1] = samples["extras"]
    return inputs
