"""Keeps a detector on the model directory's current version."""

import ctypes
import platform
from collections.abc import Callable
from contextlib import suppress
from threading import Event, Thread

import numpy as np

from rtiod_runtime.errors import RtiodError, escape_unprintable
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.progress import print_message

_POLL_SECONDS = 0.1
_DEFAULT_FRAME_SIZE = (1280, 720)


class HotReloader(Thread):
    """Loads and warms up a new version beside the served one, then replaces `detector` in one assignment.

    Versions that differ only in their galleries share their networks, so such a swap loads none.
    """

    def __init__(self, directory: ModelDirectory, load: Callable[[Version], VersionDetector], stop: Event) -> None:
        super().__init__(daemon=True)
        self._directory, self._load, self._stop_event = directory, load, stop
        self.frame_sizes: dict[int, tuple[int, int]] = {}  # to warm up at, by source index; the pipeline sets them
        self.failure: str | None = None  # why the current version is not the served one
        self._switch_version(directory.read_version())

    def run(self) -> None:
        signature = None
        while not self._stop_event.wait(_POLL_SECONDS):
            # A version that failed is retried only when it is made current again, or its files change.
            if signature == (signature := self._read_signature()):
                continue
            try:
                self._reload_if_changed()
                self.failure = None
            except Exception as error:  # no fault in another version may stop the stream
                self.failure = escape_unprintable(f"Still serving version {self.detector.version.number}: {error}")
                print_message(self.failure)

    def _read_signature(self) -> list[tuple[int, int, int]]:
        """Return the inode, size and ctime of `current` and of that version's files. No copy preserves a ctime."""
        root, statuses = self._directory.path, []
        with suppress(OSError, RtiodError):
            statuses.append((root / "current").stat())
            paths = sorted(root.glob(f"versions/{self._directory.read_current_number():04d}/*"))
            statuses += [path.stat() for path in paths]
        return [(status.st_ino, status.st_size, status.st_ctime_ns) for status in statuses]

    def _reload_if_changed(self) -> None:
        version, backend_id = self._directory.read_version(), id(self.detector.backend)
        # The number alone would miss another model's files being copied over this one's.
        if (version.number, version.manifest.model_id) == (self.detector.version.number, self._served_model_id):
            return
        self._switch_version(version)
        if id(self.detector.backend) != backend_id and platform.libc_ver()[0] == "glibc":
            self._stop_event.wait(_POLL_SECONDS)  # for the previous version's last frames
            ctypes.CDLL(None).malloc_trim(0)  # glibc would otherwise keep each freed network's memory

    def _switch_version(self, version: Version) -> None:
        detector = self._load(version)
        for width, height in set(self.frame_sizes.copy().values()) or {_DEFAULT_FRAME_SIZE}:
            detector(np.zeros((height, width, 3), np.uint8))
        self.detector, self._served_model_id = detector, version.manifest.model_id
        device = f"{detector.backend_config} on the {'GPU' if detector.backend_config.on_gpu else 'CPU'}"
        print_message(f"Serving version {version.number}: {len(detector.classes)} classes, {device}.")
        for reason in detector.rejected_backends:
            print_message(f"  Nothing faster, because {reason}.")
