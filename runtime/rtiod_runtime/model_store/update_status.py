"""The progress of a running update, shared with `serve` through a heartbeat file in the model directory."""

import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread

from pydantic import BaseModel, Field, ValidationError

from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.utils.files import create_partial_path

_HEARTBEAT_INTERVAL_SECONDS = 1.0
_HEARTBEAT_TIMEOUT_SECONDS = 15.0
_TRAINING_START, _TRAINING_SPAN = 0.1, 0.8  # as fractions of the whole update
_MIN_PROGRESS_FOR_ESTIMATE = 0.02


class UpdateStatus(BaseModel):
    source: str
    stage: str
    progress: float = Field(default=0, description="From 0 to 1")
    elapsed_seconds: float = 0
    remaining_seconds: float | None = Field(default=None, description="An estimate; null until progress is measurable")

    def set_training_progress(self, fraction: float) -> None:
        """Map the completed `fraction` of training to the progress of the whole update."""
        self.progress = _TRAINING_START + _TRAINING_SPAN * min(1, fraction)


def estimate_remaining_seconds(first: UpdateStatus, latest: UpdateStatus) -> float | None:
    """Extrapolate linearly from two samples of one update. Return None if they differ too little in progress."""
    if (progress := latest.progress - first.progress) < _MIN_PROGRESS_FOR_ESTIMATE:
        return None
    return (1 - latest.progress) * (latest.elapsed_seconds - first.elapsed_seconds) / progress


@contextmanager
def publish_update_status(directory: ModelDirectory, source: str) -> Iterator[UpdateStatus]:
    """Yield a status for the caller to modify, and write it to `directory` every second until the context exits."""
    status = UpdateStatus(source=source, stage="preparing")
    finished, partial_path, start_time = Event(), create_partial_path(directory.path), time.monotonic()

    def write_heartbeats() -> None:
        first_sample = None
        while True:
            status.elapsed_seconds = time.monotonic() - start_time
            if status.progress:
                first_sample = first_sample or status.model_copy()
                status.remaining_seconds = estimate_remaining_seconds(first_sample, status)
            with suppress(OSError):  # the update itself reports a full disk
                partial_path.write_text(status.model_dump_json(), encoding="utf-8")
                partial_path.replace(directory.update_status_path)
            if finished.wait(_HEARTBEAT_INTERVAL_SECONDS):
                return

    (thread := Thread(target=write_heartbeats, daemon=True)).start()
    try:
        yield status
    finally:
        finished.set()
        thread.join()
        for path in (partial_path, directory.update_status_path):
            path.unlink(missing_ok=True)


def read_update_status(directory: ModelDirectory) -> UpdateStatus | None:
    """Return None if no update is running, including when a killed process left a stale file."""
    with suppress(OSError, ValidationError):
        if abs(time.time() - directory.update_status_path.stat().st_mtime) < _HEARTBEAT_TIMEOUT_SECONDS:
            return UpdateStatus.model_validate_json(directory.update_status_path.read_bytes())
    return None
