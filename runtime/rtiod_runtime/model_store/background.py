"""Stores the camera's background embeddings. They contain no image, and belong to no version."""

from contextlib import suppress

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.utils.files import write_atomically

MAX_BACKGROUND_COUNT = 256
_MAX_BYTES = 1 << 22


def read_background(directory: ModelDirectory, embedding_id: str) -> np.ndarray:
    """Return unit vectors [N, D]; none if the file is absent, damaged or from another network."""
    with suppress(OSError, SafetensorError, KeyError):
        if directory.background_path.stat().st_size <= _MAX_BYTES:
            tensors = load(directory.background_path.read_bytes())
            vectors = tensors["embeddings"].astype(np.float32)
            is_compatible = tensors["embedding_id"].tobytes() == embedding_id.encode() and vectors.ndim == 2
            if is_compatible and (np.abs(np.linalg.norm(vectors, axis=1) - 1) < 0.01).all():
                return vectors[:MAX_BACKGROUND_COUNT]
    return np.zeros((0, 0), np.float32)


def write_background(directory: ModelDirectory, embedding_id: str, vectors: np.ndarray) -> None:
    identity = np.frombuffer(embedding_id.encode(), np.uint8)
    content = save({"embeddings": vectors.astype(np.float16), "embedding_id": identity})
    write_atomically(directory.background_path, content)
