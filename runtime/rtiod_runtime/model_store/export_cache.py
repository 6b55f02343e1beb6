"""Exported graphs and engines, cached in the model directory. Each was verified against torch."""

import hmac
import os
import secrets
import signal
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from platformdirs import user_cache_path, user_data_path

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.files import compute_digest, write_atomically
from rtiod_runtime.utils.gpu_device import get_gpu_fingerprint
from rtiod_runtime.utils.progress import console
from rtiod_runtime.utils.subprocesses import build_rtiod_command, describe_process_failure

_EXPORT_REVISION = 6  # increment it when a release exports differently
_FAILURE_EXPIRY_SECONDS = 7 * 24 * 3600  # a failure can be transient, such as a lack of memory
_INTERRUPTED_STATUSES = (-signal.SIGINT, -signal.SIGTERM, 128 + signal.SIGINT)

# served: queries out. compact: the same, sized for an uncrowded frame. standalone: with postprocessing.
Variant = Literal["served", "compact", "standalone"]


def compute_model_key(manifest: Manifest) -> str:
    """Return the file name prefix of every export of this network. It does not depend on the class list."""
    content = manifest.model_dump_json(include={"architecture", "preprocessing", "int8_ranges", "weights_sha256"})
    return f"{compute_digest(content.encode())}-r{_EXPORT_REVISION}"


@dataclass(frozen=True)
class FailureRecord:
    """A failed build, remembered in the user's cache so that it is not repeated at every start."""

    key: str

    @property
    def path(self) -> Path:
        return user_cache_path("rtiod") / f"{self.key}.failure"

    def read(self) -> str | None:
        if self.path.exists() and time.time() - self.path.stat().st_mtime < _FAILURE_EXPIRY_SECONDS:
            return self.path.read_text("utf-8")
        return None

    def write(self, reason: str) -> None:
        with suppress(OSError):  # the caller reports `reason` in any case
            self.path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(self.path, reason.encode())

    def clear(self) -> None:
        self.path.unlink(missing_ok=True)


@dataclass(frozen=True)
class ExportCache:
    """The exports of one backend configuration. A file name ends in its checksum, so a corrupt file is a miss."""

    directory: ModelDirectory
    config: BackendConfig
    variant: Variant = "served"

    def find(self, manifest: Manifest) -> Path | None:
        return next(self._find_intact(f"{self._get_stem(manifest)}.*"), None)

    def find_refittable(self, refit_key: str) -> Path | None:
        """Return any version's export that was stored under `refit_key`."""
        return next(self._find_intact(f"*-{self._config_key}*.{refit_key}.*"), None)

    def store(self, manifest: Manifest, content: bytes, refit_key: str = "graph") -> Path:
        name = f"{self._get_stem(manifest)}.{refit_key}.{self._compute_checksum(content)}.{self.config.format.suffix}"
        path = self._search_path[-1] / name
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, content)
        return path

    def compute_architecture_key(self, manifest: Manifest) -> str:
        """Identify the architecture, input size and configuration. It is equal for versions with other weights."""
        content = manifest.model_dump_json(include={"architecture", "preprocessing"})
        return f"{compute_digest(content.encode())}-r{_EXPORT_REVISION}-{self._config_key}"

    def get_failure_record(self, manifest: Manifest) -> FailureRecord:
        return FailureRecord(self.compute_architecture_key(manifest))

    def read_or_create(self, version: Version) -> bytes:
        """Return the export, creating it in a child process on a miss. A GPU export that failed is not retried."""
        if path := self.find(version.manifest):
            return path.read_bytes()
        config, failure = self.config, self.get_failure_record(version.manifest)
        options = (f"--format={config.backend}", f"--precision={config.precision}")
        if reason := failure.read():
            raise RtiodError(f"an earlier export failed ({reason}); `rtiod export {' '.join(options)}` retries it")
        duration = ", and can take minutes" if config.on_gpu else ""
        console.print(f"Exporting version {version.number} for {config}; this happens once{duration}.")
        source = (f"--model={self.directory.path}", f"--version={version.number}")
        command = build_rtiod_command("export", *source, *options, "--served")
        child = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
        if path := self.find(version.manifest):
            return path.read_bytes()
        reason = describe_process_failure(child.returncode, child.stderr)
        if config.on_gpu and child.returncode not in _INTERRUPTED_STATUSES:
            failure.write(reason)
        raise RtiodError(reason)

    @property
    def _config_key(self) -> str:
        """A GPU export is valid only for the device and the library version that verified it."""
        device = f"-{compute_digest(get_gpu_fingerprint(self.config).encode())}" if self.config.on_gpu else ""
        return f"{self.config.backend}-{self.config.precision}{device}"

    @property
    def _search_path(self) -> tuple[Path, ...]:
        """The last directory is written to: the user's cache, if the model directory is read-only."""
        cache = self.directory.cache_path
        is_writable = os.access(cache if cache.exists() else cache.parent, os.W_OK)
        return (cache,) if is_writable else (cache, user_cache_path("rtiod"))

    def _get_stem(self, manifest: Manifest) -> str:
        suffix = {"served": "", "compact": "-compact", "standalone": f"-{manifest.model_id}"}[self.variant]
        return f"{compute_model_key(manifest)}-{self._config_key}{suffix}"

    def _find_intact(self, pattern: str) -> Iterator[Path]:
        paths = (path for directory in self._search_path for path in directory.glob(pattern))
        return (path for path in paths if path.stem.endswith(f".{self._compute_checksum(path.read_bytes())}"))

    def _compute_checksum(self, content: bytes) -> str:
        """An engine is machine code, so it is signed: one that another user built is never loaded."""
        return (
            hmac.digest(_load_signing_key(), content, "sha256").hex()[:32]
            if self.config.is_engine
            else compute_digest(content)
        )


def _load_signing_key() -> bytes:
    path = user_data_path("rtiod", ensure_exists=True) / "engine.key"
    if not path.exists():
        write_atomically(path, secrets.token_bytes(32))
    return path.read_bytes()
