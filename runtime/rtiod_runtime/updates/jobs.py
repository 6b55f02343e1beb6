"""Jobs: changes to the model, each executed by an `rtiod` child process."""

import subprocess
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from rtiod_runtime.errors import ExitStatus
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.report import Report, read_report
from rtiod_runtime.updates.effects import UpdateEffect, compute_effect
from rtiod_runtime.utils.subprocesses import build_rtiod_command, describe_process_failure

_POLL_INTERVAL_SECONDS = 0.1
_MAX_REPORT_ROWS = 20  # the page polls the jobs, and a report can have thousands of rows

# refused: invalid input. interrupted: a transient cause, so a retry may succeed. failed: a crash.
JobState = Literal["waiting", "running", "done", "rejected", "refused", "cancelled", "interrupted", "failed"]


class EventReview(BaseModel):
    verdict: Literal["confirmed", "renamed", "wrong"]
    name: str = Field(description="The class that was taught, or that was wrongly reported")


class JobResult(BaseModel):
    state: JobState = "waiting"
    message: str = Field(default="", description="Why the job is not done, and what would help")
    previous: int | None = Field(default=None, description="The version that was current before the job")
    version: int | None = Field(default=None, description="The version that was current after the job")
    report: Report | None = Field(default=None, description="The acceptance result, with the rows that changed")
    effect: UpdateEffect | None = Field(default=None, description="Null unless the job changed the current version")


class Job(JobResult):
    id: int
    title: str
    event_reviews: dict[str, EventReview] = Field(default={}, description="By event id")
    undone: bool = Field(default=False, description="The current version no longer has the job's effect")
    can_undo: bool = False

    @property
    def is_pending(self) -> bool:
        return self.state in ("waiting", "running")


def run_job(directory: ModelDirectory, arguments: Sequence[str], should_abort: Callable[[], bool]) -> JobResult:
    """Run `rtiod ARGUMENTS` on `directory`. Once `should_abort()` is true, kill it and report "interrupted"."""
    previous, stored_numbers = directory.read_current_number(), set(directory.list_version_numbers())
    exit_status, stderr = _run_child(arguments, should_abort)
    added_numbers = sorted(set(directory.list_version_numbers()) - stored_numbers)
    report = next(filter(None, (read_report(directory, number) for number in reversed(added_numbers))), None)
    if report:
        report.rows = [row for row in report.rows if row.taught or row.is_changed][:_MAX_REPORT_ROWS]
    current = directory.read_current_number()
    was_killed = exit_status < 0 and should_abort()
    effect = compute_effect(directory, previous, added_numbers) if exit_status == 0 or was_killed else None
    state: JobState = "failed"
    message = describe_process_failure(exit_status, stderr)
    if exit_status == 0 or effect:  # a kill after the commit changes nothing
        state, message = "done", ""
    elif should_abort():
        state, message = "interrupted", "the server stopped before it had finished"
    elif exit_status == ExitStatus.rejected:
        state, message = "rejected", (report and report.reason) or message
    elif exit_status == ExitStatus.try_again:
        state = "interrupted"
    elif exit_status == ExitStatus.refused and stderr.rstrip().rpartition("\n")[2].startswith("Error: "):
        state = "refused"
    return JobResult(state=state, message=message, previous=previous, version=current, report=report, effect=effect)


def shorten_paths(message: str, model_path: Path, input_directory: Path) -> str:
    """Remove a job's internal paths from `message`."""
    return (
        message.replace(f"{input_directory}/", "").replace(f"{model_path}/", "").replace(str(model_path), "the model")
    )


def _run_child(arguments: Sequence[str], should_abort: Callable[[], bool]) -> tuple[int, str]:
    """Return the exit status and standard error."""
    with subprocess.Popen(
        build_rtiod_command(*arguments),
        stdin=subprocess.DEVNULL,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        errors="replace",
    ) as child:
        while True:
            with suppress(subprocess.TimeoutExpired):
                stderr = child.communicate(timeout=_POLL_INTERVAL_SECONDS)[1]
                return child.returncode, stderr
            if should_abort():
                child.kill()  # every write to a model directory is atomic
