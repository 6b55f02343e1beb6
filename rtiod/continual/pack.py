"""A pack: a model's set of changes in one file. docs/model-directory.md documents the format."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated

import numpy as np
from pydantic import BaseModel, ConfigDict, Field, FiniteFloat, NonNegativeInt, ValidationError
from safetensors import SafetensorError

from rtiod.data.dataset import LabelledImage
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.errors import RtiodError, describe_validation_error
from rtiod_runtime.model_store.change import Change, create_change, decode_change, decode_parts, encode_parts
from rtiod_runtime.model_store.change_log import build_update
from rtiod_runtime.model_store.change_storage import read_change_log
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.embeddings import BACKGROUND, Embeddings
from rtiod_runtime.model_store.learned_state import BaseState
from rtiod_runtime.model_store.manifest import MAX_CLASSES, ClassInfo, clean_class_name, normalize_class_name
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.images import decode_image_bytes
from rtiod_runtime.utils.output_paths import FileKind, OutputGuard

PACK = FileKind("a pack", (".rtiod",))
_PACK_FORMAT = 2
_MAX_BYTES = 256 << 20
_MAX_CROP_COUNT, _MAX_CROP_PIXELS, _MAX_TOTAL_PIXELS = 5000, 1 << 20, 100 << 20
_MAX_NORM_ERROR = 0.002  # of a unit vector in float16


class _Crop(BaseModel):
    label: NonNegativeInt
    xyxy: tuple[FiniteFloat, FiniteFloat, FiniteFloat, FiniteFloat]


class _FormatHeader(BaseModel):
    pack_format: int


class _Header(_FormatHeader):
    model_config = ConfigDict(extra="forbid")

    embedding_id: str
    weights_sha256: str
    classes: Annotated[list[ClassInfo], Field(max_length=MAX_CLASSES)]
    pictures: Annotated[list[_Crop], Field(max_length=_MAX_CROP_COUNT)]


class _DamagedPackError(Exception):
    """The message is the cause."""


@dataclass(frozen=True)
class Pack:
    path: Path
    checksum: str
    embedding_id: str
    weights_sha256: str
    classes: list[ClassInfo]  # those that `changes` teach or add, as the writer serves them
    changes: list[Change]
    crops: list[LabelledImage]  # exemplar crops, whose labels index `classes`


def write_pack(directory: ModelDirectory, output_path: Path, include_crops: bool) -> Pack:
    """Write the current version's changes to `output_path`."""
    OutputGuard([directory.path]).claim(output_path, PACK)
    version = directory.read_version()
    log, manifest = read_change_log(version), version.manifest
    if not log.changes:
        raise RtiodError(f"{directory.path} has been taught nothing; run `rtiod learn` first")
    defined_ids = {each.id for change_id in log.state.active_ids for each in log.changes[change_id].header.definitions}
    classes = [info for info in manifest.classes if info.id in defined_ids]
    crops = ReplayMemory.read(version, classes).replay if include_crops and classes else []
    header = _Header(
        pack_format=_PACK_FORMAT,
        embedding_id=manifest.embedding_id,
        weights_sha256=manifest.weights_sha256,
        classes=classes,
        pictures=[_Crop(label=crop.labels[0], xyxy=crop.xyxy[0].tolist()) for crop in crops],
    )
    parts = {"header": header.model_dump_json().encode()}
    parts |= {f"change.{change.id}": change.content for change in log.changes.values()}
    parts |= {f"picture.{index}": crop.path.read_bytes() for index, crop in enumerate(crops)}
    content = encode_parts(parts | {"sha256": compute_pack_checksum(parts)})
    if len(content) > _MAX_BYTES:
        raise RtiodError(f"{output_path} would be over {_MAX_BYTES >> 20} MB; copy the model directory instead")
    output_path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(output_path, content)
    return read_pack(output_path)


def read_pack(path: Path) -> Pack:
    """Parse an untrusted pack. Nothing in it is executed or used as a path, and every size is bounded."""
    if not path.is_file():
        raise RtiodError(f"{path} is not a file; give a pack that `rtiod pack` wrote")
    if path.stat().st_size > _MAX_BYTES:
        raise RtiodError(f"{path} is over {_MAX_BYTES >> 20} MB, which no pack is; give one that `rtiod pack` wrote")
    try:
        return _parse_pack(path, path.read_bytes())
    except ValidationError as error:
        cause = describe_validation_error(error)
    except (SafetensorError, KeyError):
        cause = "a part is missing or truncated"
    except _DamagedPackError as error:
        cause = str(error)
    raise RtiodError(f"{path} is damaged or is not a pack ({cause}); write it again with `rtiod pack`")


def compute_pack_checksum(parts: Mapping[str, bytes]) -> bytes:
    """Return the SHA-256 digest of the names and digests of all parts other than `sha256`."""
    entries = (name.encode() + hashlib.sha256(parts[name]).digest() for name in sorted(parts) if name != "sha256")
    return hashlib.sha256(b"".join(entries)).digest()


def _parse_pack(path: Path, content: bytes) -> Pack:
    parts = decode_parts(content)
    if (pack_format := _FormatHeader.model_validate_json(parts["header"]).pack_format) > _PACK_FORMAT:
        raise RtiodError(f"{path} has format {pack_format}, newer than this rtiod's {_PACK_FORMAT}; upgrade rtiod")
    if (pack_format > 1 or "sha256" in parts) and parts["sha256"] != compute_pack_checksum(parts):
        raise _DamagedPackError("its checksum differs")
    header = _Header.model_validate_json(parts["header"])
    keys = {normalize_class_name(clean_class_name(info.name)) for info in header.classes}
    if "" in keys or len(keys) < len(header.classes):
        raise _DamagedPackError("a class name is empty or repeated")
    if pack_format > 1:
        changes = [decode_change(part, str(path)) for name, part in parts.items() if name.startswith("change.")]
    else:
        embeddings = Embeddings.from_bytes(parts["embeddings"], str(path)) if "embeddings" in parts else None
        changes = [_migrate_format_1(header, embeddings)]
    crops = _decode_crops(path, header, [parts[f"picture.{index}"] for index in range(len(header.pictures))])
    checksum = hashlib.sha256(content).hexdigest()[:16]
    return Pack(path, checksum, header.embedding_id, header.weights_sha256, header.classes, changes, crops)


def _migrate_format_1(header: _Header, embeddings: Embeddings | None) -> Change:
    """Format 1 holds one gallery in place of changes, and no checksum."""
    if embeddings and not set(embeddings.names) <= {BACKGROUND, *(info.name for info in header.classes)}:
        raise _DamagedPackError("an embedding belongs to no class")
    if embeddings and (abs(np.linalg.norm(embeddings.vectors, axis=1) - 1) > _MAX_NORM_ERROR).any():
        raise _DamagedPackError("an embedding does not have unit length")
    # The box count of a shipped class includes the base model's own.
    classes = [info if info.is_user_defined else info.model_copy(update={"boxes": 0}) for info in header.classes]
    change_header, embeddings = build_update(BaseState(header.embedding_id, [], None, {}), [], classes, embeddings, [])
    return create_change(change_header.model_copy(update={"source": "a pack of format 1"}), embeddings)


def _decode_crops(path: Path, header: _Header, encoded_images: Sequence[bytes]) -> list[LabelledImage]:
    crops, total_pixels = [], 0
    for entry, encoded in zip(header.pictures, encoded_images, strict=True):
        image = LabelledImage.from_array(decode_image_bytes(encoded, str(path), _MAX_CROP_PIXELS), entry.xyxy, [0])
        box = image.xyxy[0].clip(0, (image.width, image.height) * 2)
        total_pixels += image.width * image.height
        if entry.label >= len(header.classes) or (box[2:] <= box[:2]).any() or total_pixels > _MAX_TOTAL_PIXELS:
            raise _DamagedPackError("its images are too large, or do not fit their labels")
        crops.append(
            replace(image, xyxy=box[None].astype(np.float32), labels=np.array([entry.label])).as_exemplar_crop()
        )
    return crops
