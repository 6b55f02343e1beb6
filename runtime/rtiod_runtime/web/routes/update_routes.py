"""Routes that change the model. Each enqueues a job and returns it."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import AfterValidator, Field, model_validator

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.change import ChangeId
from rtiod_runtime.model_store.manifest import MAX_CLASSES, normalize_class_name, validate_class_name
from rtiod_runtime.updates.job_store import JobRequest
from rtiod_runtime.updates.jobs import EventReview, Job
from rtiod_runtime.web.context import ServerContext
from rtiod_runtime.web.routes.model_routes import find_job
from rtiod_runtime.web.routes.write_access import create_write_router
from rtiod_runtime.web.schemas import BoxReference, Guide, StrictRequest
from rtiod_runtime.web.teaching.clips import ClipFrame
from rtiod_runtime.web.teaching.examples import BoxExample, write_box_examples, write_image_examples
from rtiod_runtime.web.uploads import IMAGE_REQUEST_BODY, read_uploaded_image

CHANGES_PER_MINUTE = 60
MAX_EXAMPLES = 64
_MAX_FILENAME_BYTES = 255
_MAX_TITLE_NAMES = 3


def _validate_class_name(name: str) -> str:
    try:
        return validate_class_name(name)
    except RtiodError as error:
        raise ValueError(str(error)) from None


ClassName = Annotated[str, AfterValidator(_validate_class_name)]
# Model formats 1 to 3 did not limit the length of a name.
ExistingClassName = Annotated[str, Field(min_length=1, max_length=4096, pattern=r"^[^\x00]*$")]


class TeachRequest(StrictRequest):
    name: ClassName = Field(alias="class")
    wrong: bool = Field(default=False, description="The examples are false positives, of that class or any other")
    boxes: list[BoxReference] = Field(default=[], max_length=MAX_EXAMPLES)
    objects: list[int] = Field(default=[], max_length=MAX_EXAMPLES, description="Ids from /tray")
    events: list[str] = Field(default=[], max_length=MAX_EXAMPLES, description="Ids from /events")

    @model_validator(mode="after")
    def _require_examples(self) -> "TeachRequest":
        if not (self.boxes or self.objects or self.events):
            raise ValueError("there is nothing to teach; give boxes, objects or events")
        return self


class ClassNamesRequest(StrictRequest):
    names: list[ExistingClassName] = Field(min_length=1, max_length=MAX_CLASSES)


class RenameRequest(StrictRequest):
    old: ExistingClassName
    new: ClassName


class RollbackRequest(StrictRequest):
    to: int | None = Field(default=None, ge=1, lt=10**9, description="By default, the current version's parent")


def create_update_router(context: ServerContext) -> APIRouter:
    router, submit_job = create_write_router(context.listener, CHANGES_PER_MINUTE), context.update_queue.submit_job

    @router.post("/teach", status_code=202)
    def teach_examples(body: TeachRequest) -> Job:
        """Teach boxes of clips, objects of the tray and events as one class, or as false positives."""
        if all(reference.box for reference in body.boxes):
            return _submit_box_examples(context, body)
        if any(reference.box for reference in body.boxes) or body.objects or body.events or body.wrong:
            raise RtiodError("images without a box can only be taught by themselves; give each a box")
        frames = [context.clips.get_frame(reference.clip, reference.index) for reference in body.boxes]
        return _submit_image_examples(context, body.name, frames)

    @router.post("/teach/picture", status_code=202, openapi_extra=IMAGE_REQUEST_BODY)
    async def teach_image(request: Request, name: Annotated[ClassName, Query(alias="class")]) -> Job:
        """Teach an image that shows one object."""
        frame = await run_in_threadpool(ClipFrame.from_upload, await read_uploaded_image(request))
        return await run_in_threadpool(_submit_image_examples, context, name, [frame])

    @router.post("/classes/add", status_code=202)
    def add_classes(body: ClassNamesRequest) -> Job:
        """Add classes from the catalogue, by name or by a pattern such as `warning--*`."""
        return submit_job(f"Add {_summarize_names(body.names)}", JobRequest(operation="add", operands=body.names))

    @router.post("/classes/rename", status_code=202)
    def rename_class(body: RenameRequest) -> Job:
        """Rename one class."""
        request = JobRequest(operation="rename", operands=[body.old, body.new])
        return submit_job(f"Rename {body.old} to {body.new}", request)

    @router.post("/classes/remove", status_code=202)
    def remove_classes(body: ClassNamesRequest) -> Job:
        """Remove classes by name. A name is never a pattern."""
        return submit_job(f"Remove {_summarize_names(body.names)}", JobRequest(operation="remove", operands=body.names))

    @router.post("/rollback", status_code=202)
    def switch_version(body: RollbackRequest) -> Job:
        """Make a stored version current."""
        if body.to is None:
            return submit_job("Go back one version", JobRequest(operation="rollback"))
        return submit_job(f"Switch to version {body.to}", JobRequest(operation="rollback", operands=[str(body.to)]))

    @router.post("/jobs/{number}/undo", status_code=202)
    def undo_job(number: int) -> Job:
        """Revert one job, and keep every other change."""
        job = find_job(context, number)
        if not job.effect or not job.can_undo:
            cause = "it changed nothing that still applies" if job.undone or not job.effect else "later changes need it"
            raise RtiodError(f"job {number} cannot be undone: {cause}")
        request = JobRequest(operation="retract", operands=job.effect.change_ids)
        if not job.effect.change_ids:
            request = JobRequest(operation="rollback", operands=[str(job.previous)], required_version=job.version)
        return submit_job(f"Undo: {job.title}", request)

    @router.post("/changes/{change_id}/retract", status_code=202)
    def retract_change(change_id: ChangeId) -> Job:
        """Retract one change of /changes, on every vehicle of the fleet."""
        return submit_job(f"Retract change {change_id[:8]}", JobRequest(operation="retract", operands=[change_id]))

    @router.delete("/jobs/{number}", status_code=204)
    def cancel_job(number: int) -> None:
        """Cancel a waiting or running job."""
        context.update_queue.cancel_job(find_job(context, number).id)

    @router.put("/guide", status_code=204)
    def set_guide(guide: Guide) -> None:
        """Show a row of steps at the top of the page, as the demo does. An empty list hides it."""
        context.guide = guide if guide.steps else None

    return router


def _submit_box_examples(context: ServerContext, body: TeachRequest) -> Job:
    examples = []
    for reference in body.boxes:
        frame = context.clips.get_frame(reference.clip, reference.index)
        examples.append(BoxExample(frame, frame.clamp_box(reference.box or ())))
    tray_objects = context.tray.get_objects(body.objects)
    events = [context.event_history.get_event(event_id) for event_id in body.events]
    examples += [tray_object.crop.to_example() for tray_object in tray_objects]
    for event in events:
        if not (crop := event.to_object_crop()):
            raise RtiodError(f"the event {event.record.id} has no usable crop; teach the object from a frame")
        examples.append(crop.to_example())
    filename, guide = f"{_create_input_name('not ' * body.wrong + body.name)}.json", context.guide

    def handle_success() -> None:
        context.tray.remove_objects(tray_objects)
        if guide and not body.wrong:
            guide.complete_teaching_step()

    return context.update_queue.submit_job(
        f"Unlearn a false {body.name}" if body.wrong else f"Teach {body.name}",
        JobRequest(operation="learn_negatives" if body.wrong else "learn_boxes", operands=[filename]),
        write_inputs=lambda directory: write_box_examples(directory / filename, body.name, examples),
        on_success=handle_success,
        event_reviews={event.record.id: _create_review(event.record.name, body) for event in events},
    )


def _submit_image_examples(context: ServerContext, class_name: str, frames: Sequence[ClipFrame]) -> Job:
    # `learn` takes the class name from the images' directory.
    if class_name.startswith(".") or {"/", "\\"} & set(class_name) or len(class_name.encode()) > _MAX_FILENAME_BYTES:
        raise RtiodError(f"an image without a box cannot be named {class_name!r}; draw a box, or choose a plainer name")
    input_name = _create_input_name(class_name)

    def write_inputs(directory: Path) -> None:
        write_image_examples(directory / input_name, class_name, frames)

    request = JobRequest(operation="learn_images", operands=[input_name])
    on_success = context.guide.complete_teaching_step if context.guide else None
    return context.update_queue.submit_job(f"Teach {class_name}", request, write_inputs, on_success)


def _create_review(detected_name: str, body: TeachRequest) -> EventReview:
    is_same_class = normalize_class_name(detected_name) == normalize_class_name(body.name)
    return EventReview(verdict="wrong" if body.wrong else "confirmed" if is_same_class else "renamed", name=body.name)


def _create_input_name(subject: str) -> str:
    """Return a safe file name, which the history shows as the version's source."""
    return "page-" + re.sub(r"\W+", "-", subject)[:40]


def _summarize_names(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= _MAX_TITLE_NAMES else f"{len(names)} classes"
