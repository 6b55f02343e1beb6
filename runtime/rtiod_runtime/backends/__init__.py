"""The interface of an inference backend."""

from threading import Lock
from typing import NamedTuple, Protocol

import numpy as np

INPUT_NAME = "images"
MAX_QUERIES = 128  # of a head whose query count depends on the frame
_CLASS_SLOT_MULTIPLE = 64
_warm_up_lock = Lock()


class Queries(NamedTuple):
    """A network's output for one image: the base head's queries, then those of any branch.

    Padding and suppressed duplicates have zero scores and a zero embedding.
    """

    boxes: np.ndarray  # [Q, 4], xyxy in pixels
    scores: np.ndarray  # [Q, outputs]: the base head's outputs, then the branch's; each head has 0 for the other's
    embeddings: np.ndarray  # [Q, D] of unit length; a branch's are zero

    def select(self, indices: np.ndarray) -> "Queries":
        return Queries(*(array[indices] for array in self))


class Backend(Protocol):
    """Thread-safe and synchronous. Returned arrays belong to the caller."""

    resizes: bool  # whether it accepts frames of any size, and resizes them on its device

    def __call__(self, image: np.ndarray) -> Queries:
        """Run on a uint8 BGR `image` [H, W, 3]. Boxes are in the pixels of the model's input."""


class ExportBackend(Backend, Protocol):
    """Runs an exported graph or engine. Its constructor calls `warm_up`."""

    def run(self, image: np.ndarray) -> list[np.ndarray]:
        """Return the outputs that the backend was opened for, without their batch axis."""

    def __call__(self, image: np.ndarray) -> Queries:
        return Queries(*self.run(image))

    def warm_up(self, input_shape: tuple[int, ...]) -> None:
        """Make the first call, one thread at a time: two concurrent first calls can deadlock OpenVINO's bindings."""
        with _warm_up_lock:
            self.run(np.zeros(input_shape, np.uint8))


def count_class_slots(output_count: int) -> int:
    """Return a head's output count in an engine. With spare slots, new classes need only a refit."""
    return -(-output_count // _CLASS_SLOT_MULTIPLE) * _CLASS_SLOT_MULTIPLE
