"""A version's gallery: the labelled embeddings from which `GalleryClassifier` is built."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Annotated

import numpy as np
from numpy.typing import ArrayLike
from pydantic import BaseModel, ConfigDict, Field, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.version import Version

EMBEDDINGS_FILENAME = "embeddings.safetensors"
BACKGROUND = ""  # the name of an embedding that shows no object
MAX_EMBEDDINGS = 100_000
_COLUMNS = ("vectors", "names", "origins", "groups")


class Origin(IntEnum):
    catalogue = 0  # a drawing, named by its meaning
    base = 1  # a real example that shipped with the network, named by its meaning
    taught = 2  # the user's example or negative, named by its class
    inferred = 3  # background that was mined, not labelled


class SimilarityConfig(BaseModel):
    """Maps cosines between one network's embeddings to scores."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    scale: Annotated[float, Field(gt=0, le=60)] = 30.0  # the inverse temperature
    floor: Annotated[float, Field(ge=-1, le=1)] = 0.6  # the cosine at which a class is as likely as no class
    unused_handicap: Annotated[float, Field(ge=0, le=1)] = 0.0  # subtracted from the cosines of meanings not in use
    same_object: Annotated[float, Field(ge=-1, le=1)] = 0.8  # embeddings above this cosine can conflict
    objectness_power: Annotated[float, Field(ge=0, le=4)] = 0.0  # above 0 if the network is class-agnostic


class _Header(BaseModel):
    names: list[str]
    likeness: SimilarityConfig  # a stored key


@dataclass(frozen=True, eq=False)
class Embeddings:
    vectors: np.ndarray  # [N, D] float32, unit length
    names: np.ndarray  # [N] str
    origins: np.ndarray  # [N] Origin
    # [N] int64. Embeddings from one image share a group, as do indistinguishable catalogue drawings.
    groups: np.ndarray
    similarity: SimilarityConfig

    @classmethod
    def from_vectors(
        cls,
        vectors: np.ndarray,
        names: str | Sequence[str],
        origin: Origin,
        groups: ArrayLike = 0,
        similarity: SimilarityConfig | None = None,
    ) -> "Embeddings":
        """Round `vectors` [N, D] to float16, so that scores are equal before and after storing."""
        count = len(vectors)
        return cls(
            vectors.astype(np.float16).astype(np.float32),
            np.broadcast_to(np.array(names, object), count),
            np.full(count, origin, np.uint8),
            np.broadcast_to(np.asarray(groups, np.int64), count),
            similarity or SimilarityConfig(),
        )

    def __len__(self) -> int:
        return len(self.vectors)

    def __getitem__(self, indices: np.ndarray | slice) -> "Embeddings":
        return replace(self, **{name: getattr(self, name)[indices] for name in _COLUMNS})

    def __add__(self, other: "Embeddings") -> "Embeddings":
        return concatenate_embeddings([self, other])

    def deduplicate(self) -> "Embeddings":
        """Return each embedding once, in an order that depends only on the set."""
        keys = zip(self.origins.tolist(), self.names, map(bytes, self.vectors), self.groups.tolist(), strict=True)
        indices = {key: index for index, key in enumerate(keys)}
        return self[np.array([indices[key] for key in sorted(indices)], int)]

    @property
    def meanings(self) -> list[str]:
        """The catalogue, in name order; empty for a network that has none."""
        return sorted(set(self.names[self.origins == Origin.catalogue]))

    def to_bytes(self) -> bytes:
        names, labels = np.unique(self.names, return_inverse=True)
        header = _Header(names=names.tolist(), likeness=self.similarity).model_dump_json().encode()
        return save(
            {
                "header": np.frombuffer(header, np.uint8),
                "vectors": self.vectors.astype(np.float16),
                "labels": labels.astype(np.uint16),
                "origins": np.array(self.origins),
                "groups": np.array(self.groups),
            }
        )

    @classmethod
    def from_bytes(cls, content: bytes, name: str) -> "Embeddings":
        """Parse and validate untrusted `content`. `name` identifies it in error messages."""
        damaged = RtiodError(f"{name} is damaged; restore it from a copy")
        try:
            tensors = load(content)
            header = _Header.model_validate_json(tensors["header"].tobytes())
            vectors, names = tensors["vectors"].astype(np.float32), np.array(header.names, object)[tensors["labels"]]
            origins, groups = tensors["origins"].astype(np.uint8), tensors["groups"].astype(np.int64)
        except (SafetensorError, ValidationError, KeyError, IndexError):
            raise damaged from None
        if vectors.ndim != 2 or not np.shape(names) == origins.shape == groups.shape == vectors.shape[:1]:
            raise damaged
        if len(vectors) > MAX_EMBEDDINGS:
            raise RtiodError(f"{name} holds over {MAX_EMBEDDINGS:,} embeddings; remove some classes where it was made")
        # A longer vector would outscore every other.
        if not (np.linalg.norm(vectors, axis=1) < 1.01).all() or (origins > max(Origin)).any():
            raise damaged
        return cls(vectors, names, origins, groups, header.likeness)


def concatenate_embeddings(parts: Sequence[Embeddings]) -> Embeddings:
    """Join `parts` in order. The result has the first one's `similarity`."""
    vectors, names, origins, groups = (np.concatenate([getattr(part, name) for part in parts]) for name in _COLUMNS)
    return Embeddings(vectors, names, origins, groups, parts[0].similarity)


def read_embeddings(version: Version) -> Embeddings | None:
    """Return the gallery of `version`, or None if it has none."""
    if (checksum := version.manifest.embeddings_sha256) is None:
        return None
    content = version.read_verified_file(EMBEDDINGS_FILENAME, checksum)
    return Embeddings.from_bytes(content, str(version.path / EMBEDDINGS_FILENAME))
