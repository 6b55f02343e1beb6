"""Persistent storage of jobs in `MODEL/jobs/ID/`, so that queued changes survive a restart."""

import glob
import shutil
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Literal

from filelock import BaseFileLock, FileLock, Timeout
from pydantic import BaseModel, ValidationError

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.updates.jobs import Job
from rtiod_runtime.utils.files import fsync_path, write_atomically

_RECORD_FILENAME = "job.json"

Operation = Literal[
    "learn_boxes", "learn_images", "learn_negatives", "add", "rename", "remove", "rollback", "retract", "inbox"
]


class JobRequest(BaseModel):
    """What a job does. It is not a command line, since a model directory may come from an untrusted source."""

    operation: Operation
    operands: list[str] = []  # class names, change ids, a version number, or the name of an input file
    required_version: int | None = None  # the job is refused unless this version is current

    def build_arguments(self, input_directory: Path) -> list[str]:
        """Return the `rtiod` arguments of any operation but "inbox"."""
        operands = self.operands
        input_path = input_directory / Path("".join(operands[:1])).name
        return {
            "learn_boxes": ["learn", f"--new-classes={input_path}", "--partial"],
            "learn_images": ["learn", f"--new-classes={input_path}"],
            "learn_negatives": ["learn", f"--negatives={input_path}"],
            "add": ["classes", "add", "--", *operands],
            # Escaped, because a name such as "a*" would act as a pattern once its own class is gone.
            "rename": ["classes", "rename", "--", *map(glob.escape, operands[:1]), *operands[1:]],
            "remove": ["classes", "remove", "--", *map(glob.escape, operands)],
            "rollback": ["rollback", *(f"--to={number}" for number in operands)],
            "retract": ["fleet", "retract", "--", *operands],
        }[self.operation]


class JobRecord(BaseModel):
    job: Job
    request: JobRequest
    start_count: int = 0


class JobStore:
    """Several servers may share `path`. Each holds a file lock on every pending job that it will run."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._locks: dict[int, BaseFileLock] = {}

    def get_input_directory(self, job_id: int) -> Path:
        return self._get_job_directory(job_id) / "inputs"

    def load_records(self) -> list[JobRecord]:
        """Return the finished jobs, and claim the pending ones that no running server owns, in order of id."""
        records = []
        for job_id in self._list_ids():
            record = self._read_record(job_id)
            if record and not record.job.is_pending:
                records.append(record)
            elif self._claim_job(job_id):
                if record := self._read_record(job_id):  # its owner may have changed it before the claim
                    records.append(record)
                else:  # a submission that was interrupted before it was acknowledged
                    self.delete_record(job_id)
        return records

    def create_record(self, job: Job, request: JobRequest, write_inputs: Callable[[Path], None] | None) -> JobRecord:
        """Durably store `job` under a new id, with the files that `write_inputs(directory)` creates."""
        job_id = None
        try:
            job_id = self._allocate_id()
            if write_inputs:
                (input_directory := self.get_input_directory(job_id)).mkdir(mode=0o700)
                write_inputs(input_directory)
                for path in (*input_directory.rglob("*"), input_directory):
                    fsync_path(path)
            self.save_record(record := JobRecord(job=job.model_copy(update={"id": job_id}), request=request))
            fsync_path(self._path)
        except OSError as error:
            if job_id:
                self.delete_record(job_id)
            remedy = "check the free space and the permissions"
            raise RtiodError(f"the change cannot be stored in {self._path} ({error.strerror}); {remedy}") from None
        return record

    def save_record(self, record: JobRecord) -> None:
        """Store `record`. A finished job's inputs are deleted, and its lock is released."""
        job_id = record.job.id
        write_atomically(self._get_job_directory(job_id) / _RECORD_FILENAME, record.model_dump_json().encode())
        if not record.job.is_pending:
            shutil.rmtree(self.get_input_directory(job_id), ignore_errors=True)
            self._release_job(job_id)

    def delete_record(self, job_id: int) -> None:
        shutil.rmtree(self._get_job_directory(job_id), ignore_errors=True)
        self._release_job(job_id)

    def release_jobs(self) -> None:
        """Let another server claim the pending jobs."""
        for job_id in list(self._locks):
            self._release_job(job_id)

    def _get_job_directory(self, job_id: int) -> Path:
        return self._path / str(job_id)

    def _list_ids(self) -> list[int]:
        return sorted(
            int(path.name) for path in self._path.glob("*") if path.name.isdecimal() and not path.is_symlink()
        )

    def _allocate_id(self) -> int:
        self._path.mkdir(exist_ok=True)
        job_id = max(self._list_ids(), default=0)
        while True:
            job_id += 1
            with suppress(FileExistsError):  # another server allocated it
                self._get_job_directory(job_id).mkdir()
                self._claim_job(job_id)
                return job_id

    def _read_record(self, job_id: int) -> JobRecord | None:
        with suppress(OSError, ValidationError):
            record = JobRecord.model_validate_json((self._get_job_directory(job_id) / _RECORD_FILENAME).read_bytes())
            record.job.id = job_id
            return record
        return None

    def _claim_job(self, job_id: int) -> bool:
        """Return False if another server owns the job, or if the directory is read-only."""
        lock = FileLock(self._get_job_directory(job_id) / ".lock", thread_local=False)
        with suppress(Timeout, OSError):
            lock.acquire(timeout=0)
            self._locks[job_id] = lock
        return job_id in self._locks

    def _release_job(self, job_id: int) -> None:
        if lock := self._locks.pop(job_id, None):
            lock.release()
