"""What one update teaches about one class of the general network, in the form that is stored and shared."""

from typing import NamedTuple

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load, save

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.general_network import EMBEDDING_WIDTH
from rtiod_runtime.inference.token_samples import INPUT_WIDTH, SAMPLE_DTYPE, load_background_bank

MAX_PAYLOAD_BYTES = 90_000
OUTPUT_WIDTH = 5  # four box residuals and a logit
_DESCRIPTOR_SCALE = 256  # stored as int8; no component of a whitened unit vector nears 0.5


class Mlp(NamedTuple):
    """A perceptron with one ReLU layer and a linear skip connection."""

    hidden: np.ndarray  # [INPUT_WIDTH, H]; H is 0 for a linear model
    output: np.ndarray  # [H, OUTPUT_WIDTH]
    skip: np.ndarray  # [INPUT_WIDTH, OUTPUT_WIDTH]

    def predict(self, inputs: np.ndarray) -> np.ndarray:
        return np.maximum(inputs @ self.hidden, 0) @ self.output + inputs @ self.skip


ZERO_MLP = Mlp(
    *(np.zeros(shape, np.float32) for shape in ((INPUT_WIDTH, 0), (0, OUTPUT_WIDTH), (INPUT_WIDTH, OUTPUT_WIDTH)))
)
NO_DESCRIPTORS = np.zeros((0, EMBEDDING_WIDTH), np.float32)


class ObjectPayload(NamedTuple):
    samples: np.ndarray  # [N] SAMPLE_DTYPE: a weighted subset of the update's tokens
    box_count: int = 0
    mlp: Mlp = ZERO_MLP  # fitted on all of the update's tokens
    examples: np.ndarray = NO_DESCRIPTORS  # [E, D] descriptors of labelled boxes
    false_alarms: np.ndarray = NO_DESCRIPTORS  # [F, D] descriptors of rejected detections

    def to_bytes(self) -> bytes:
        descriptors = {"examples": self.examples, "false_alarms": self.false_alarms}
        return save(
            {
                "network_id": np.frombuffer(load_background_bank().network_id, np.uint8),
                "box_count": np.array([self.box_count], np.uint32),
                "samples": np.frombuffer(self.samples.tobytes(), np.uint8),
                **{name: np.ascontiguousarray(each, np.float16) for name, each in self.mlp._asdict().items()},
                **{name: _quantize_descriptors(each) for name, each in descriptors.items()},
            }
        )

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "ObjectPayload":
        """Parse and validate `content`. `name` identifies it in error messages."""
        if len(content) > MAX_PAYLOAD_BYTES:
            raise RtiodError(f"{name} has {len(content):,} bytes of examples, over the limit of {MAX_PAYLOAD_BYTES:,}")
        try:
            tensors = load(content)
            network_id = tensors["network_id"].tobytes()
            payload = cls(
                np.frombuffer(tensors["samples"].tobytes(), SAMPLE_DTYPE),
                int(tensors["box_count"].item()),
                Mlp(*(tensors[field].astype(np.float32) for field in Mlp._fields)),
                *(tensors[field].astype(np.float32) / _DESCRIPTOR_SCALE for field in ("examples", "false_alarms")),
            )
            payload._validate_arrays()
        except (SafetensorError, KeyError, ValueError, OverflowError) as error:
            raise RtiodError(f"{name} has malformed examples ({error}); create it again at its source") from None
        if network_id != load_background_bank().network_id:
            raise RtiodError(f"{name} was taught on another release's general network; teach the class again")
        return payload

    def _validate_arrays(self) -> None:
        hidden_width = self.mlp.hidden.size // INPUT_WIDTH
        expected_shapes = [(INPUT_WIDTH, hidden_width), (hidden_width, OUTPUT_WIDTH), (INPUT_WIDTH, OUTPUT_WIDTH)]
        descriptors = (self.examples, self.false_alarms)
        if [each.shape for each in self.mlp] != expected_shapes or any(
            each.shape[1:] != (EMBEDDING_WIDTH,) for each in descriptors
        ):
            raise ValueError("an array has the wrong shape")
        columns = [self.samples[field] for field in ("extras", "residual")]
        if not all((abs(each) < 1000).all() for each in (*self.mlp, *columns)):
            raise ValueError("a weight or a sample is out of range")
        targets, weights = self.samples["target"], self.samples["weight"]
        if (
            not 0 <= self.box_count < 2**32
            or not ((targets >= 0) & (targets <= 1) & (weights > 0) & (weights < 100)).all()
        ):
            raise ValueError("a count or a target is out of range")
        if not all((np.linalg.norm(each, axis=1) < 1.05).all() for each in descriptors):
            raise ValueError("a descriptor is not a unit vector")


def _quantize_descriptors(descriptors: np.ndarray) -> np.ndarray:
    return (descriptors * _DESCRIPTOR_SCALE).round().clip(-127, 127).astype(np.int8)
