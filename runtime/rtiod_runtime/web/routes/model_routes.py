"""Read-only routes for the model, its history, its updates and the fleet."""

from typing import Annotated

from fastapi import APIRouter, Query, Response
from fastapi.responses import HTMLResponse
from pydantic import BaseModel, Field

from rtiod_runtime.fleet.status import FleetStatus
from rtiod_runtime.model_store.catalogue import list_unused_meanings
from rtiod_runtime.model_store.change_log import ChangeSummary
from rtiod_runtime.model_store.change_storage import read_change_log
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.history import HistoryEntry, read_history
from rtiod_runtime.model_store.learned_state import Conflict
from rtiod_runtime.model_store.update_status import UpdateStatus, read_update_status
from rtiod_runtime.updates.inbox import InboxItem
from rtiod_runtime.updates.jobs import Job
from rtiod_runtime.web.context import ServerContext
from rtiod_runtime.web.errors import NotFoundError
from rtiod_runtime.web.schemas import Guide

# A report is sandboxed because its model directory may come from an untrusted source.
_REPORT_POLICY = "sandbox; default-src 'none'; img-src data:; style-src 'unsafe-inline'; frame-ancestors 'none'"


class ClassRecord(BaseModel):
    name: str
    parents: tuple[str, ...] = Field(description="Its path in the class tree, root first")
    taught: bool = Field(description="Whether a user taught it from examples")
    threshold: float


class ModelRecord(BaseModel):
    version: int
    model_id: str
    backend: str
    precision: str
    input_size: tuple[int, int] = Field(description="Width and height")
    classes: list[ClassRecord]


class UpdatesRecord(BaseModel):
    running: UpdateStatus | None = Field(description="Any update of the model, including one started in a terminal")
    jobs: list[Job] = Field(description="The pending and the recent jobs, oldest first")
    inbox: list[InboxItem]
    inbox_problem: str | None = Field(description="Why the inbox cannot be listed")
    inbox_path: str
    inbox_watched: bool
    guide: Guide | None
    server_id: str = Field(description="Changes when the server restarts")
    tray_stamp: int = Field(description="Changes when the objects in /tray do")
    events_stamp: int = Field(description="Changes when the events in /events do")
    history_stamp: str = Field(description="Changes when /versions does")


class ChangeListing(BaseModel):
    changes: list[ChangeSummary] = Field(description="The newest first, followed by any older ones in a conflict")
    total: int
    conflicts: list[Conflict]


def create_model_router(context: ServerContext) -> APIRouter:
    router, directory, update_queue = APIRouter(tags=["model"]), context.directory, context.update_queue

    @router.get("/model")
    def get_model() -> ModelRecord:
        """Return the served version and its classes."""
        detector = context.detector
        manifest = detector.version.manifest
        return ModelRecord(
            version=detector.version.number,
            model_id=detector.model_id,
            backend=detector.backend_config.backend,
            precision=detector.precision,
            input_size=(manifest.preprocessing.width, manifest.preprocessing.height),
            classes=[
                ClassRecord(
                    name=info.name,
                    parents=info.parents,
                    taught=info.taught or (info.is_user_defined and info.boxes > 0),
                    threshold=threshold,
                )
                for info, threshold in zip(manifest.classes, detector.thresholds.tolist(), strict=True)
            ],
        )

    @router.get("/classes")
    def list_classes() -> list[ClassRecord]:
        """Return the classes of the served version."""
        return get_model().classes

    @router.get("/catalogue")
    def list_catalogue() -> list[str]:
        """Return the classes that can be added without examples."""
        return list_unused_meanings(context.detector.version)

    @router.get("/versions")
    def list_versions() -> list[HistoryEntry]:
        """Return every version in the model directory."""
        return read_history(directory)

    @router.get("/versions/{number}/report", response_class=HTMLResponse)
    def get_report(number: int) -> Response:
        """Return the acceptance report of an update."""
        if number not in directory.list_version_numbers() or not directory.get_report_path(number).is_file():
            raise NotFoundError(f"version {number} has no report")
        return HTMLResponse(
            directory.get_report_path(number).read_bytes(), headers={"Content-Security-Policy": _REPORT_POLICY}
        )

    @router.get("/updates")
    def get_updates() -> UpdatesRecord:
        """Return the progress of a running update, the recent jobs, and the inbox's items."""
        inbox_items, inbox_problem = update_queue.inbox.get_overview()
        return UpdatesRecord(
            running=read_update_status(directory),
            jobs=update_queue.list_jobs(),
            inbox=inbox_items,
            inbox_problem=inbox_problem,
            inbox_path=str(directory.inbox_path),
            inbox_watched=update_queue.inbox.is_watched,
            guide=context.guide,
            server_id=context.server_id,
            tray_stamp=context.tray.stamp,
            events_stamp=context.event_history.stamp,
            history_stamp=_compute_history_stamp(directory),
        )

    @router.get("/jobs/{number}")
    def get_job(number: int) -> Job:
        """Return one job, with its acceptance result once it has run."""
        return find_job(context, number)

    @router.get("/changes")
    def list_changes(limit: Annotated[int, Query(ge=1)] = 50) -> ChangeListing:
        """Return the served version's changes, and the conflicts between them."""
        log = read_change_log(context.detector.version)
        summaries, conflicts = log.summarize()[::-1], list(log.state.conflicts)
        conflicting_ids = {change_id for conflict in conflicts for change_id in conflict.change_ids}
        changes = summaries[:limit] + [summary for summary in summaries[limit:] if summary.id in conflicting_ids]
        return ChangeListing(changes=changes, total=len(summaries), conflicts=conflicts)

    @router.get("/fleet")
    def get_fleet_status() -> FleetStatus | None:
        """Return the broker connection and each vehicle's status, or null without --fleet."""
        return context.get_fleet_status() if context.get_fleet_status else None

    return router


def find_job(context: ServerContext, job_id: int) -> Job:
    if not (job := next((job for job in context.update_queue.list_jobs() if job.id == job_id), None)):
        raise NotFoundError(f"there is no job {job_id}; /updates lists the recent ones")
    return job


def _compute_history_stamp(directory: ModelDirectory) -> str:
    paths = (directory.path / name for name in ("current", "versions", "reports"))
    return "-".join(f"{path.stat().st_mtime_ns:x}" for path in paths if path.exists())
