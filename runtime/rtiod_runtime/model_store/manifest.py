"""The JSON description of one model version. docs/model-directory.md documents the format."""

import hashlib
import re
import unicodedata
from datetime import datetime, timezone
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, JsonValue, model_validator

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.utils.backend_config import BackendConfig

FORMAT_VERSION = 4
MAX_CLASSES = 5000
MAX_CLASS_NAME_LENGTH = 200
_ZERO_WIDTH_CHARACTERS = dict.fromkeys(map(ord, "\u00ad\u200b\u200e\u200f\u2060\ufeff"))  # common in pasted text
# Control characters, surrogates and direction overrides. str.isprintable would also reject the joiners that Persian,
# Indic scripts and emoji need.
_UNPRINTABLE_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff\u202a-\u202e\u2066-\u2069]")

Action = Literal["train", "learn", "import", "calibrate", "merge", "classes", "retract", "sync"]
Ranges = dict[str, tuple[FiniteFloat, FiniteFloat]]


def normalize_class_name(name: str) -> str:
    """Return the comparison key of `name`, which ignores case, spacing and Unicode composition."""
    return unicodedata.normalize("NFC", " ".join(name.split()).casefold())


def clean_class_name(name: str) -> str:
    """Return `name` as stored: single spaces, composed accents and no zero-width characters."""
    return unicodedata.normalize("NFC", " ".join(name.translate(_ZERO_WIDTH_CHARACTERS).split()))


def validate_class_name(name: str) -> str:
    """Return the cleaned `name`. Raise RtiodError if it is empty, unprintable or too long."""
    cleaned = clean_class_name(name)
    if not 1 <= len(cleaned) <= MAX_CLASS_NAME_LENGTH or _UNPRINTABLE_CHARACTER.search(cleaned):
        cause = f"has {len(cleaned)} characters" if len(cleaned) > MAX_CLASS_NAME_LENGTH else "cannot name a class"
        raise RtiodError(f"{cleaned[:40]!r} {cause}; give a name of 1 to {MAX_CLASS_NAME_LENGTH} printable characters")
    return cleaned


def get_utc_timestamp() -> str:
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


class Record(BaseModel):
    """An immutable stored record that rejects unknown keys."""

    model_config = ConfigDict(frozen=True, extra="forbid")


class ClassInfo(Record):
    name: str
    parents: tuple[str, ...] = ()  # ancestors in the class tree, root first
    boxes: int = 0  # total number of training boxes
    taught: bool = False  # True if a trained branch scores the class
    # Column in the base head, or in the branch if `taught`. None if only a gallery scores the class.
    output: Annotated[int, Field(ge=0)] | None = None
    threshold: Annotated[float, Field(gt=0, le=1)] | None = None
    auto_threshold: bool = False  # True if `learn` set `threshold` and may change it; False for `calib thresholds`
    meaning: str | None = None  # the catalogue entry that the class represents
    stable_id: str | None = None  # set only where `id` differs from its default

    @property
    def id(self) -> str:
        """The identifier that survives renames and is equal on every vehicle."""
        return self.stable_id or self.meaning or normalize_class_name(self.name)

    @property
    def is_user_defined(self) -> bool:
        """Whether the class was taught or added, as opposed to shipped with the network."""
        return self.taught or self.auto_threshold or (self.output is None and self.meaning in (None, self.name))

    def with_id(self, class_id: str) -> "ClassInfo":
        unpinned = self.model_copy(update={"stable_id": None})
        return unpinned if unpinned.id == class_id else self.model_copy(update={"stable_id": class_id})


class Provenance(Record):
    action: Action
    source: str
    created: str = Field(default_factory=get_utc_timestamp)
    details: dict[str, JsonValue] = {}


class Manifest(Record):
    format_version: int = FORMAT_VERSION
    parent: int | None = None
    classes: Annotated[list[ClassInfo], Field(min_length=1, max_length=MAX_CLASSES)]
    base_classes: Annotated[int, Field(ge=1, le=MAX_CLASSES)]  # the base head's outputs; some may have no class
    branch_classes: Annotated[int, Field(ge=0, le=MAX_CLASSES)] = 0  # the branch's outputs; 0 without a branch
    architecture: dict[str, JsonValue]
    preprocessing: Preprocessing
    # Lowest and highest activation by layer. With them the model is served as INT8, without them as FP32.
    int8_ranges: Ranges = {}
    float_layers: tuple[str, ...] = ()  # backbone layers that `calib int8` found too sensitive
    int8_backend: Literal["onnx", "openvino"] = "onnx"  # the better choice for this network in INT8 on a CPU
    precision_note: str | None = None  # why INT8 was disabled for all or part of this network
    serving: BackendConfig | None = None  # from `calib latency`
    weights_sha256: str
    embeddings_sha256: str | None = None  # of the sign gallery
    objects_sha256: str | None = None  # of the classes fitted on the general network
    changes_sha256: str | None = None  # of the change log index; None until the first change
    embedder_sha256: str | None = None  # of the earlier weights whose embeddings this network still gives
    relearned_packs: tuple[str, ...] = ()  # checksums, so that merging such a pack again trains nothing
    provenance: Provenance

    @model_validator(mode="after")
    def _validate_outputs(self) -> "Manifest":
        for info in self.classes:
            if info.output is not None and info.output >= (self.branch_classes if info.taught else self.base_classes):
                raise ValueError(f"the class {info.name!r} has the output {info.output}, which the network lacks")
        return self

    @property
    def model_id(self) -> str:
        """Equal for versions with the same content, whatever their numbers, directories and history."""
        history_keys = {"format_version", "parent", "provenance", "changes_sha256"}
        content = self.model_dump_json(exclude=history_keys, exclude_defaults=True)
        return hashlib.sha256(content.encode()).hexdigest()[:16]

    @property
    def embedding_id(self) -> str:
        """Equal for versions whose embeddings can be compared."""
        return (self.embedder_sha256 or self.weights_sha256)[:16]

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(info.name for info in self.classes)
