"""The single writer of a served model. It runs submitted jobs in order, and inbox items when none is waiting."""

import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event, Lock, Thread

from rtiod_runtime.errors import BusyError, RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.updates.effects import EffectChecker
from rtiod_runtime.updates.inbox import Inbox
from rtiod_runtime.updates.inbox_items import prepare_item_arguments
from rtiod_runtime.updates.job_store import JobRecord, JobRequest, JobStore
from rtiod_runtime.updates.jobs import EventReview, Job, JobResult, run_job, shorten_paths
from rtiod_runtime.utils.files import get_display_name
from rtiod_runtime.utils.progress import print_message

MAX_WAITING_JOBS = 32
_RECENT_JOB_COUNT = 30
_MAX_STORED_JOBS = 2000  # older jobs are kept only for their event reviews
_MAX_START_COUNT = 3
_INBOX_SETTLE_SECONDS = 3.0
_POLL_INTERVAL_SECONDS = 0.05
_LOCK_POLL_INTERVAL_SECONDS = 0.2


class UpdateQueue(Thread):
    """A thread that runs jobs until `stop` is set. Jobs that are pending then are resumed by the next server.

    inbox_interval_seconds: the interval between inbox scans, or None to leave the inbox unwatched.
    training_minutes: the value of `learn --minutes`.
    """

    def __init__(
        self,
        directory: ModelDirectory,
        inbox_interval_seconds: float | None,
        training_minutes: float | None,
        stop: Event,
    ) -> None:
        super().__init__(daemon=True)
        self._directory, self._stop_event = directory, stop
        self._inbox_interval_seconds, self._training_minutes = inbox_interval_seconds, training_minutes
        self._lock, self._effects = Lock(), EffectChecker(directory)
        self._store = JobStore(directory.path.absolute() / "jobs")
        self._records = {record.job.id: record for record in self._store.load_records()}
        self._cancelled_ids: set[int] = set()
        self._success_callbacks: dict[int, Callable[[], object]] = {}
        self.inbox = Inbox(directory, is_watched=bool(inbox_interval_seconds))
        for record in self._list_records("waiting", "running"):
            # The inbox's ledger decides whether its items are retried.
            is_resumable = record.request.operation != "inbox" and record.start_count < _MAX_START_COUNT
            interruption = JobResult(state="interrupted", message="the server stopped before it had finished")
            self._set_result(record, JobResult() if is_resumable else interruption)

    def submit_job(
        self,
        title: str,
        request: JobRequest,
        write_inputs: Callable[[Path], None] | None = None,
        on_success: Callable[[], object] | None = None,
        event_reviews: dict[str, EventReview] | None = None,
    ) -> Job:
        """Store and enqueue a job. `write_inputs(directory)` creates the files that `request` names."""
        if len(self._list_records("waiting")) >= MAX_WAITING_JOBS:
            raise BusyError(f"{MAX_WAITING_JOBS} changes are waiting already; try again when they are done")
        job = Job(id=0, title=title, event_reviews=event_reviews or {})
        record = self._store.create_record(job, request, write_inputs)
        with self._lock:
            if on_success:
                self._success_callbacks[record.job.id] = on_success
            self._records[record.job.id] = record
            return record.job

    def cancel_job(self, job_id: int) -> None:
        """Drop a waiting job, or kill a running one. Raises RtiodError if it has finished."""
        with self._lock:
            if not (record := self._records[job_id]).job.is_pending:
                raise RtiodError(f"job {job_id} has already finished; undo it instead")
            self._cancelled_ids.add(job_id)
        if record.job.state == "waiting":
            self._set_result(record, JobResult(state="cancelled"))

    def list_jobs(self, include_reviews: bool = False) -> list[Job]:
        """Return the pending and recent jobs, oldest first. `include_reviews` adds older jobs that reviewed events."""
        with self._lock:
            jobs = [record.job for _, record in sorted(self._records.items())]
        older_jobs = [job for job in jobs[:-_RECENT_JOB_COUNT] if job.is_pending or include_reviews]
        return [self._annotate_job(job) for job in older_jobs + jobs[-_RECENT_JOB_COUNT:]]

    def run(self) -> None:
        next_scan_time = 0.0  # scan at startup, since a vehicle may never run for a whole interval
        while self._run_waiting_jobs(_POLL_INTERVAL_SECONDS):
            if self._inbox_interval_seconds and time.monotonic() >= next_scan_time:
                try:
                    self._learn_inbox()
                except (RtiodError, OSError) as error:
                    print_message(f"The inbox is skipped until the next scan: {error}")
                next_scan_time = time.monotonic() + self._inbox_interval_seconds
        self._store.release_jobs()

    def _annotate_job(self, job: Job) -> Job:
        if not job.effect:
            return job
        flags = {"undone": self._effects.is_undone(job.effect), "can_undo": self._effects.can_undo(job.effect)}
        return job.model_copy(update=flags)

    def _list_records(self, *states: str) -> list[JobRecord]:
        with self._lock:
            return [record for record in self._records.values() if record.job.state in states]

    def _run_waiting_jobs(self, min_seconds: float) -> bool:
        """Run jobs until `min_seconds` have passed and none is waiting. Return False once the queue is stopped."""
        deadline = time.monotonic() + min_seconds
        while not self._stop_event.is_set():
            if waiting_records := self._list_records("waiting"):
                self._run_submitted_job(waiting_records[0])
            elif time.monotonic() >= deadline:
                return True
            else:
                self._stop_event.wait(_POLL_INTERVAL_SECONDS)
        return False

    def _run_submitted_job(self, record: JobRecord) -> None:
        def prepare_arguments(input_directory: Path) -> list[str]:
            request = record.request
            if request.required_version not in (None, self._directory.read_current_number()):
                raise RtiodError("a later change depends on it, so it cannot be undone alone; switch versions instead")
            if request.operation == "rollback" and not request.operands:
                # Storing the target makes the job idempotent, in case it is repeated after a crash.
                request.operands = [str(parent)] if (parent := self._directory.read_version().manifest.parent) else []
                self._store.save_record(record)
            return request.build_arguments(input_directory)

        result = self._execute_job(record, prepare_arguments, self._store.get_input_directory(record.job.id))
        if result.state == "interrupted":
            if self._stop_event.is_set():  # an orderly shutdown is not a failed attempt
                record.start_count = 0
            result = JobResult() if record.start_count < _MAX_START_COUNT else result
        if result.state == "done" and (on_success := self._success_callbacks.get(record.job.id)):
            on_success()
        self._set_result(record, result)

    def _learn_inbox(self) -> None:
        while self.inbox.list_waiting_items():
            listing_digest = None
            while listing_digest != (listing_digest := self.inbox.compute_listing_digest()):  # a copy is in progress
                if not self._run_waiting_jobs(_INBOX_SETTLE_SECONDS):
                    return
            for item in self.inbox.list_waiting_items():
                if not self._run_waiting_jobs(0) or self.inbox.compute_listing_digest() != listing_digest:
                    break
                self._learn_item(item)
            else:
                return

    def _learn_item(self, item: Path) -> None:
        title = f"Learn {get_display_name(item)} from the inbox"
        record = self._records[self.submit_job(title, JobRequest(operation="inbox")).id]
        result = JobResult(state="failed", message="the inbox could not be updated")
        try:
            attempt = self.inbox.begin_attempt(item)
            with TemporaryDirectory(prefix="rtiod-") as temporary_path:
                result = self._execute_job(record, partial(prepare_item_arguments, item), Path(temporary_path))
            self.inbox.finish_attempt(item, attempt, result)
        finally:
            self._set_result(record, result)

    def _execute_job(
        self, record: JobRecord, prepare_arguments: Callable[[Path], list[str]], input_directory: Path
    ) -> JobResult:
        """Wait for any other writer, then run the arguments that `prepare_arguments(input_directory)` returns."""

        def should_abort() -> bool:
            return self._stop_event.is_set() or record.job.id in self._cancelled_ids

        try:
            result = JobResult(state="interrupted", message="the server stopped before it had started")
            if self._wait_for_write_lock(should_abort):
                record.start_count += 1
                self._set_result(record, JobResult(state="running"))
                result = run_job(self._directory, self._add_options(prepare_arguments(input_directory)), should_abort)
        except RtiodError as error:
            result = JobResult(state="refused", message=str(error))
        except Exception as error:  # reported as the job's result, so that the thread survives for later jobs
            result = JobResult(state="failed", message=str(error))
        result.message = shorten_paths(result.message, self._directory.path.absolute(), input_directory)
        is_cancelled = record.job.id in self._cancelled_ids and result.state != "done"
        return JobResult(state="cancelled") if is_cancelled else result

    def _set_result(self, record: JobRecord, result: JobResult) -> None:
        """Update, store and log a job, and drop the records that exceed the retention limits."""
        with self._lock:
            job = record.job = record.job.model_copy(update=dict(result))
            try:
                self._store.save_record(record)
            except OSError as error:
                print_message(f"The state of job {job.id} is not stored: {error}")
            if not job.is_pending:
                self._success_callbacks.pop(job.id, None)
            for age, (job_id, old) in enumerate(sorted(self._records.items(), reverse=True)):
                has_reviews = old.job.state == "done" and old.job.event_reviews
                if not old.job.is_pending and age >= (_MAX_STORED_JOBS if has_reviews else _RECENT_JOB_COUNT):
                    self._store.delete_record(self._records.pop(job_id).job.id)
        status = "started." if job.state == "running" else ": ".join(filter(None, (job.state, job.message)))
        print_message(f"{job.title}: {status}")
        for warning in job.report.warnings if job.report else ():
            print_message(f"Warning: {warning}")

    def _add_options(self, arguments: list[str]) -> list[str]:
        options = [f"--model={self._directory.path.absolute()}"]
        if arguments[0] in ("learn", "merge"):
            options.append("--background")
        if arguments[0] == "learn" and self._training_minutes:
            options.append(f"--minutes={self._training_minutes}")
        index = arguments.index("--") if "--" in arguments else len(arguments)
        return [*arguments[:index], *options, *arguments[index:]]

    def _wait_for_write_lock(self, should_abort: Callable[[], bool]) -> bool:
        """Block while another process, such as `rtiod learn`, writes. Return False if aborted."""
        while not should_abort():
            with suppress(BusyError), self._directory.lock_for_writing():
                return True
            self._stop_event.wait(_LOCK_POLL_INTERVAL_SECONDS)
        return False
