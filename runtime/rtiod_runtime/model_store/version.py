"""One immutable version of a model."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

from pydantic import BaseModel

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.manifest import FORMAT_VERSION, Manifest
from rtiod_runtime.utils.validation import wrap_validation_errors

MANIFEST_FILENAME = "manifest.json"
WEIGHTS_FILENAME = "weights.safetensors"
_REMEDY = "restore the directory from a copy, or run `rtiod rollback --to` an earlier version"


class _Header(BaseModel):
    format_version: int


@dataclass(frozen=True)
class Version:
    number: int
    path: Path
    manifest: Manifest

    def read_verified_file(self, filename: str, sha256: str) -> bytes:
        """Return the content of `filename` in this version. Raise RtiodError unless its checksum is `sha256`."""
        return read_verified_file(self.path / filename, sha256)

    @classmethod
    def read(cls, number: int, path: Path) -> "Version":
        file = path / MANIFEST_FILENAME
        try:
            text = file.read_bytes()
        except OSError as error:
            raise RtiodError(f"{file} cannot be read ({error.strerror}); {_REMEDY}") from None
        with wrap_validation_errors(f"{file} is damaged", _REMEDY):
            if (format_version := _Header.model_validate_json(text).format_version) > FORMAT_VERSION:
                remedy = f"newer than this rtiod's {FORMAT_VERSION}; upgrade rtiod"
                raise RtiodError(f"{file} has format {format_version}, {remedy}")
            manifest = Manifest.model_validate_json(text)
            return cls(number, path, _migrate_format_2(manifest) if format_version < 3 else manifest)

    @property
    def directory_path(self) -> Path:
        """The model directory that contains this version."""
        return self.path.parents[1]

    def read_weights(self) -> bytes:
        return self.read_verified_file(WEIGHTS_FILENAME, self.manifest.weights_sha256)


def read_verified_file(path: Path, sha256: str) -> bytes:
    """Return the content of `path`. Raise RtiodError unless its SHA-256 digest starts with `sha256`."""
    content = path.read_bytes() if path.is_file() else b""
    if not sha256 or not hashlib.sha256(content).hexdigest().startswith(sha256):
        raise RtiodError(f"{path} is missing or damaged (its checksum differs); {_REMEDY}")
    return content


def _migrate_format_2(old: Manifest) -> Manifest:
    """Convert a manifest of format 1 or 2, in which a class's index is its output."""
    fields = {
        "classes": [info.model_copy(update={"output": index}) for index, info in enumerate(old.classes)],
        "branch_classes": len(old.classes) if any(info.taught for info in old.classes) else 0,
        "int8_backend": "onnx" if old.architecture.get("foveated") else "openvino",
    }
    return Manifest.model_validate(dict(old) | fields)


def write_manifest(version_path: Path, manifest: Manifest) -> None:
    current = manifest.model_copy(update={"format_version": FORMAT_VERSION})
    (version_path / MANIFEST_FILENAME).write_text(current.model_dump_json(indent=1), encoding="utf-8")
