"""One immutable, content-addressed change to what a model has learned, and its binary encoding."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Literal

import numpy as np
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError
from safetensors.numpy import load, save

from rtiod_runtime.errors import RtiodError, describe_validation_error
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings, Origin
from rtiod_runtime.model_store.manifest import MAX_CLASSES, Record, normalize_class_name

CHANGE_FORMAT = 1
MAX_CHANGE_BYTES = 32 << 20
CHANGE_ID_LENGTH, SHORT_ID_LENGTH = 32, 12
_MIN_ID_PREFIX_LENGTH = 4

ChangeId = Annotated[str, Field(pattern=f"^[0-9a-f]{{{CHANGE_ID_LENGTH}}}$")]
ChangeKind = Literal["examples", "negatives", "correction", "add", "rename", "remove", "retract"]
# Wider than MAX_CLASS_NAME_LENGTH, because formats 1 to 3 did not limit names.
_Text = Annotated[str, Field(min_length=1, max_length=4096)]


class ClassDefinition(Record):
    """Creates the class unless it exists. Every change that teaches a class defines it, so each stands alone."""

    id: _Text
    name: _Text
    meaning: _Text | None = None
    parents: Annotated[tuple[_Text, ...], Field(max_length=100)] = ()
    added_boxes: Annotated[int, Field(ge=0, lt=1 << 40)] = 0
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None  # None keeps the previous one
    requires_training: bool = False  # the class exists only in models whose network has an output for it


class ChangeHeader(Record):
    change_format: int = CHANGE_FORMAT
    embedding_id: _Text  # the base model
    # Hybrid logical clock: Unix milliseconds, and above the clock of every change that the author had applied.
    clock: Annotated[int, Field(ge=0, lt=1 << 62)] = 0
    kind: ChangeKind = "examples"
    created: Annotated[str, Field(max_length=40)] = ""
    vehicle: Annotated[str, Field(max_length=64)] = ""
    source: Annotated[str, Field(max_length=200)] = ""
    definitions: Annotated[tuple[ClassDefinition, ...], Field(max_length=MAX_CLASSES)] = ()
    renames: dict[_Text, _Text] = Field(default_factory=dict)  # class id -> new name
    removals: tuple[_Text, ...] = ()  # class ids
    retractions: tuple[ChangeId, ...] = ()
    supersedes: tuple[ChangeId, ...] = ()  # earlier changes that this one contradicts deliberately
    object_class_ids: tuple[_Text, ...] = ()  # the class of each object payload


class _FormatHeader(BaseModel):
    change_format: int = CHANGE_FORMAT


@dataclass(frozen=True, eq=False)
class Change:
    id: str
    content: bytes  # the encoding, of which `id` is the hash
    header: ChangeHeader
    embeddings: Embeddings | None  # `names` holds class ids, or BACKGROUND
    object_payloads: tuple[bytes, ...]  # parallel to `header.object_class_ids`

    @property
    def sort_key(self) -> tuple[int, str]:
        """The total order of changes, equal on every vehicle."""
        return self.header.clock, self.id

    @property
    def has_evidence(self) -> bool:
        """Whether the change teaches or tunes a class, as opposed to only editing the class list."""
        has_threshold = any(definition.threshold for definition in self.header.definitions)
        return bool(self.embeddings or self.object_payloads or has_threshold)


def compute_change_id(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:CHANGE_ID_LENGTH]


def resolve_change_id(prefix: str, change_ids: Collection[str]) -> str:
    matches = [change_id for change_id in change_ids if change_id.startswith(prefix.lower())]
    if len(matches) != 1 or len(prefix) < _MIN_ID_PREFIX_LENGTH:
        cause = "is too short to identify one change" if matches else "is not the id of a known change"
        raise RtiodError(f"{prefix[:80]!r} {cause}; `rtiod fleet changes` lists the ids")
    return matches[0]


def encode_parts(parts: Mapping[str, bytes]) -> bytes:
    """Serialize named byte strings as a safetensors file."""
    return save({name: np.frombuffer(part, np.uint8) for name, part in parts.items()})


def decode_parts(content: bytes) -> dict[str, bytes]:
    """Invert `encode_parts`. Raises SafetensorError, or KeyError for a dtype that NumPy lacks."""
    return {name: part.tobytes() for name, part in load(content).items()}


def create_change(
    header: ChangeHeader, embeddings: Embeddings | None = None, object_payloads: Sequence[bytes] = ()
) -> Change:
    parts = {f"object.{index}": payload for index, payload in enumerate(object_payloads)}
    parts["header"] = header.model_dump_json().encode()
    if embeddings:
        parts["embeddings"] = embeddings.deduplicate().to_bytes()
    return decode_change(encode_parts(parts), "the update")


def decode_change(content: bytes, name: str) -> Change:
    """Parse and validate untrusted `content`. `name` identifies it in error messages."""
    if len(content) > MAX_CHANGE_BYTES:
        raise RtiodError(f"{name} is oversized (over {MAX_CHANGE_BYTES >> 20} MB); teach fewer classes at a time")
    try:
        parts = decode_parts(content)
        if (change_format := _FormatHeader.model_validate_json(parts["header"]).change_format) > CHANGE_FORMAT:
            raise RtiodError(f"{name} has format {change_format}, newer than {CHANGE_FORMAT}; upgrade rtiod")
        header = ChangeHeader.model_validate_json(parts["header"])
        payloads = tuple(parts[f"object.{index}"] for index in range(len(header.object_class_ids)))
    except ValidationError as error:
        raise RtiodError(f"{name} is malformed ({describe_validation_error(error)})") from None
    except (SafetensorError, KeyError):
        raise RtiodError(f"{name} is malformed (a part is missing or truncated)") from None
    embeddings = Embeddings.from_bytes(parts["embeddings"], name) if "embeddings" in parts else None
    if problem := _find_inconsistency(header, embeddings):
        raise RtiodError(f"{name} is malformed ({problem})")
    return Change(compute_change_id(content), content, header, embeddings, payloads)


def _find_inconsistency(header: ChangeHeader, embeddings: Embeddings | None) -> str | None:
    class_ids = {definition.id for definition in header.definitions}
    names = [*(definition.name for definition in header.definitions), *header.renames.values()]
    if len(class_ids) < len(header.definitions) or not all(map(normalize_class_name, names)):
        return "a class is repeated or has an empty name"
    if not class_ids.issuperset(header.object_class_ids):
        return "an object payload belongs to no class"
    if embeddings:
        is_example = embeddings.names != BACKGROUND
        if not class_ids.issuperset(embeddings.names[is_example]):
            return "an embedding belongs to no class"
        if (embeddings.origins[is_example] != Origin.taught).any() or Origin.catalogue in embeddings.origins:
            return "it would change the catalogue"
    return None
