"""The model directory: numbered versions, a pointer to the current one, their changes, and a cache."""

import os
import shutil
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout
from platformdirs import user_data_path

from rtiod_runtime.errors import BusyError, RtiodError
from rtiod_runtime.model_store.change_storage import CHANGES_DIRECTORY, read_change_ids
from rtiod_runtime.model_store.manifest import Manifest
from rtiod_runtime.model_store.version import MANIFEST_FILENAME, Version, write_manifest
from rtiod_runtime.utils.files import (
    PARTIAL_PREFIX,
    attach_path_to_errors,
    create_partial_path,
    fsync_path,
    replace_atomically,
    write_atomically,
)

STARTER_PATH = Path(__file__).parents[1] / "starter"
_MODEL_FILENAMES = {"current", "versions", "changes", "cache", "checkpoint.safetensors", "retention.json", "lost+found"}
_ABANDONED_SECONDS = 600
_ENTRY_TIMEOUT_SECONDS = 60
_ROLLED_BACK_FILENAME = "rolled-back.txt"

ModelPath = str | os.PathLike[str] | None


def get_default_model_path() -> Path:
    return user_data_path("rtiod") / "model"


def link_or_copy_file(source: Path, target: Path) -> None:
    """Share a file between two versions. Versions are immutable, so a hard link is safe."""
    try:
        os.link(source, target, follow_symlinks=False)
    except (OSError, NotImplementedError):  # FAT and exFAT have no links
        shutil.copyfile(source, target, follow_symlinks=False)


class ModelDirectory:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.background_path = path / "background.safetensors"  # embeddings that `serve` samples from the camera
        self.cache_path = path / "cache"
        self.checkpoint_path = path / "checkpoint.safetensors"  # the state of an unfinished `train`
        self.inbox_path = path / "inbox"  # labelled files that `serve --update-every` learns from
        self.kept_frames_path = path / "kept"  # of `serve --keep-frames`
        self.regression_sets_path = path / "checks"  # of `learn --check`
        self.retention_path = path / "retention.json"
        self.update_status_path = path / "update.json"

    @classmethod
    def open(cls, model: ModelPath = None) -> "ModelDirectory":
        """Open an existing directory. Without `model`, open the user's own, created from the starter on first use."""
        directory = cls(get_default_model_path() if model is None else Path(model))
        if model is None and not directory.has_model:
            with directory.lock_for_writing(wait_seconds=60):
                if not directory.has_model:
                    directory.add_copy(STARTER_PATH)
        if not directory.has_model:
            cause = "is not an rtiod model directory" if directory.path.exists() else "does not exist"
            raise RtiodError(f"{directory.path} {cause}; make one with `rtiod init` or `rtiod train`")
        directory._require_no_links()
        return directory

    @property
    def has_model(self) -> bool:
        return (self.path / "current").is_file()

    def get_report_path(self, number: int, suffix: str = ".html") -> Path:
        """Return the path of the acceptance report of version `number`."""
        return self.path / "reports" / f"{number:04d}{suffix}"

    def list_version_numbers(self) -> list[int]:
        return sorted(int(path.name) for path in self.path.glob("versions/*") if path.name.isdecimal())

    def get_next_number(self) -> int:
        return max(self.list_version_numbers(), default=0) + 1

    def read_current_number(self) -> int:
        pointer = self.path / "current"
        try:
            return int(pointer.read_bytes())
        except ValueError:
            raise RtiodError(f"{pointer} holds no version number; run `rtiod rollback --to N`") from None

    def read_version(self, number: int | None = None) -> Version:
        """Read version `number`, by default the current one."""
        if number is None:
            number = self.read_current_number()
        if number not in self.list_version_numbers():
            raise RtiodError(f"{self.path} has no version {number}; `rtiod history` lists those it has")
        return Version.read(number, self._get_version_path(number))

    def require_unused_or_model(self) -> None:
        """Raise RtiodError if the path holds no model but contains other files."""
        if self.has_model or not self.path.exists():
            return
        if not self.path.is_dir() or any(
            path.name not in _MODEL_FILENAMES and not path.name.startswith(".") for path in self.path.iterdir()
        ):
            raise RtiodError(f"{self.path} holds other files; give --model a new or empty directory")

    @contextmanager
    def lock_for_writing(self, wait_seconds: float = 0, *, is_brief: bool = False) -> Iterator[None]:
        """Hold the exclusive write lock, or raise BusyError after `wait_seconds`. Readers need no lock.

        is_brief: other writers wait for this one instead of failing, so that replication never fails a user's command.
        """
        self.require_unused_or_model()
        self._require_no_links()
        if self.path.exists() and not os.access(self.path, os.W_OK):
            raise RtiodError(f"{self.path} is read-only; make it writable, or copy it and give --model the copy")
        is_new = not self.path.exists()
        (self.path / "versions").mkdir(parents=True, exist_ok=True)
        entry_lock, lock = FileLock(self.path / "versions" / ".lock"), FileLock(self.path / ".lock")
        try:
            entry_lock.acquire(_ENTRY_TIMEOUT_SECONDS)
            lock.acquire(wait_seconds)
        except Timeout:
            entry_lock.release()
            raise BusyError(f"{self.path} is being changed by another rtiod; wait for it to finish") from None
        try:
            if not is_brief:
                entry_lock.release()
            with attach_path_to_errors(self.path):
                self._remove_abandoned_files()
                yield
        finally:
            lock.release()
            entry_lock.release()
            if is_new and not self.list_version_numbers() and not self.checkpoint_path.exists():
                shutil.rmtree(self.path)

    @contextmanager
    def stage_version(self) -> Iterator[Path]:
        """Yield a temporary directory for a new version. It is deleted unless it is passed to `add_version`."""
        staged = create_partial_path(self.path / "versions")
        staged.mkdir()
        try:
            yield staged
        finally:
            shutil.rmtree(staged, ignore_errors=True)

    def add_version(self, staged: Path, reports: Mapping[str, bytes] | None = None) -> Version:
        """Store a staged version under the next number, without making it current.

        reports: file content by suffix. It is written first, so that a kill cannot leave the version without it.
        """
        number = self.get_next_number()
        self._remove_reports(number)
        for suffix, content in (reports or {}).items():
            self.get_report_path(number).parent.mkdir(exist_ok=True)
            write_atomically(self.get_report_path(number, suffix), content)
        replace_atomically(staged, self._get_version_path(number))
        return self.read_version(number)

    def add_copy(self, version_path: Path, manifest: Manifest | None = None) -> Version:
        """Store a copy of `version_path` as the new current version. `manifest`, if given, replaces its own."""
        Version.read(0, version_path).read_weights()
        with self.stage_version() as staged:
            # Not copytree, which follows links and carries over read-only modes.
            for path in sorted(version_path.rglob("*")):
                copy = staged / path.relative_to(version_path)
                if path.is_dir() and not path.is_symlink():
                    copy.mkdir()
                elif version_path.is_relative_to(self.path) and path.name != MANIFEST_FILENAME:
                    link_or_copy_file(path, copy)
                else:
                    shutil.copyfile(path, copy, follow_symlinks=False)
            if manifest:
                write_manifest(staged, manifest)
            version = self.add_version(staged)
        self.make_current(version)
        return version

    def remove_version(self, number: int) -> None:
        self.remove_subdirectory(self._get_version_path(number))
        self._remove_reports(number)

    def remove_subdirectory(self, path: Path) -> None:
        """Delete a subdirectory atomically, by renaming it to a partial name first."""
        path.rename(renamed := create_partial_path(self.path / "versions"))
        fsync_path(renamed.parent)
        shutil.rmtree(renamed)

    def make_current(self, version: Version) -> None:
        write_atomically(self.path / "current", f"{version.number}\n".encode())

    def rollback(self, number: int | None = None) -> Version:
        """Make `number` current, or else the version that the current one came from."""
        with self.lock_for_writing():
            if number is None and (number := self.read_version().manifest.parent) is None:
                raise RtiodError(f"the current version of {self.path} has no parent; choose one with --to")
            version = self.read_version(number)
            version.read_weights()
            with suppress(RtiodError):  # a rollback is the remedy for a damaged current version
                if dropped_ids := read_change_ids(self.read_version()) - read_change_ids(version):
                    change_ids = sorted(self.read_rolled_back_ids() | dropped_ids)
                    write_atomically(self.path / _ROLLED_BACK_FILENAME, "\n".join(change_ids).encode())
            self.make_current(version)
            return version

    def read_rolled_back_ids(self) -> set[str]:
        """Return the changes that a rollback has dropped, which the fleet must not apply again."""
        path = self.path / _ROLLED_BACK_FILENAME
        return set(path.read_text("ascii", "replace").split()) if path.exists() else set()

    def _remove_reports(self, number: int) -> None:
        for suffix in (".html", ".json", ".txt"):
            self.get_report_path(number, suffix).unlink(missing_ok=True)

    def _require_no_links(self) -> None:
        """Reject symbolic links, through which an untrusted directory could redirect reads, writes and deletions."""
        patterns = ("*", "versions/*", "versions/*/*", "cache/*", "reports/*", "checks/*", "kept/*", "kept/*/*.json")
        for path in (path for pattern in (*patterns, f"{CHANGES_DIRECTORY}/*") for path in self.path.glob(pattern)):
            if path.is_symlink() and path != self.inbox_path:  # the inbox is only ever read
                raise RtiodError(f"{path} is a link, which a model directory may not hold; replace it with a copy")

    def _remove_abandoned_files(self) -> None:
        for path in self.path.glob(f"versions/{PARTIAL_PREFIX}*"):
            shutil.rmtree(path)
        # Exports and `serve` write without the lock, so a recent file may still be in use.
        for path in (*self.path.glob(f"{PARTIAL_PREFIX}*"), *self.path.glob(f"*/{PARTIAL_PREFIX}*")):
            with suppress(FileNotFoundError):
                if path.parent != self.inbox_path and time.time() - path.stat().st_mtime > _ABANDONED_SECONDS:
                    path.unlink()

    def _get_version_path(self, number: int) -> Path:
        return self.path / "versions" / f"{number:04d}"
