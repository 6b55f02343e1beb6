"""Routes for selecting examples from clips and the tray. They write nothing to disk."""

from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, FiniteFloat, model_validator

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.serving.pipeline import detect_frame
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.sources.videos import VideoFile
from rtiod_runtime.web.context import ServerContext
from rtiod_runtime.web.errors import NotFoundError
from rtiod_runtime.web.frame_views import FrameView, create_frame_view, encode_data_url, round_box
from rtiod_runtime.web.routes.write_access import create_write_router
from rtiod_runtime.web.schemas import BoxReference, StrictRequest, Xyxy
from rtiod_runtime.web.teaching.box_tracking import track_box
from rtiod_runtime.web.teaching.clips import Clip, ClipFrame, create_stream_clip, create_video_clip
from rtiod_runtime.web.teaching.examples import create_thumbnail
from rtiod_runtime.web.teaching.tray import MAX_GROUPS
from rtiod_runtime.web.unnamed_objects import guess_class_names, select_box_embeddings
from rtiod_runtime.web.uploads import IMAGE_REQUEST_BODY, read_uploaded_image

REQUESTS_PER_MINUTE = 1200
_MAX_VIEW_SIDE = 1920
_MIN_PROPOSAL_OBJECTNESS = 0.1


class ClipRequest(StrictRequest):
    source: int = 0
    frame: int | None = Field(
        default=None, ge=0, lt=2**53, description="The nearest buffered frame is used; by default the newest"
    )
    position: FiniteFloat | None = Field(default=None, ge=0, le=1e7, description="Seconds into a video file")


class ClipRecord(BaseModel):
    id: str
    start: int = Field(description="The index of the requested frame")
    positions: list[float | None] = Field(description="For each frame, its seconds into a video file")
    duration: float | None = Field(description="The video's duration, if the source is seekable")


class TrackRequest(StrictRequest):
    box: Xyxy | None = None
    point: tuple[FiniteFloat, FiniteFloat] | None = Field(default=None, description="x, y of the object to select")

    @model_validator(mode="after")
    def _require_box_or_point(self) -> "TrackRequest":
        if (self.box is None) == (self.point is None):
            raise ValueError("give either box or point")
        return self


class TrackRecord(BaseModel):
    guesses: list[str]
    boxes: list[BoxReference] = Field(description="The selected box, then the same object in other frames")


class TrayObjectRecord(BaseModel):
    id: int
    thumbnail: str = Field(description="A JPEG as a data URL")


class TrayGroupRecord(BaseModel):
    id: int
    sightings: int
    guesses: list[str] = Field(description="Class names, most likely first")
    objects: list[TrayObjectRecord]


def create_example_router(context: ServerContext) -> APIRouter:
    router = create_write_router(context.listener, REQUESTS_PER_MINUTE)

    def store_clip(clip: Clip, duration: float | None = None) -> ClipRecord:
        clip_id, positions = context.clips.add_clip(clip), [frame.position for frame in clip.frames]
        return ClipRecord(id=clip_id, start=clip.start_index, positions=positions, duration=duration)

    @router.post("/clips", status_code=201)
    def create_clip(body: ClipRequest) -> ClipRecord:
        """Hold the frames around one frame or position of a source. The stream continues."""
        if not (results := context.frame_buffer.get_results(body.source)):
            raise NotFoundError(f"source {body.source} has delivered no frame; /health lists the sources")
        source = context.sources[body.source]
        if isinstance(source, VideoFile) and body.position is not None:
            return store_clip(create_video_clip(source, body.position), source.duration)
        if body.position is not None and body.frame is None:
            raise RtiodError(f"{source.name} is not a video file; give a frame, not a position")
        return store_clip(create_stream_clip([result.frame for result in results], body.frame))

    @router.post("/clips/upload", status_code=201, openapi_extra=IMAGE_REQUEST_BODY)
    async def upload_clip(request: Request) -> ClipRecord:
        """Hold an uploaded image as a clip of one frame."""
        return store_clip(Clip([await run_in_threadpool(ClipFrame.from_upload, await read_uploaded_image(request))]))

    @router.get("/clips/{clip}/{index}")
    def get_clip_view(clip: str, index: int) -> FrameView:
        """Return one frame of a clip, with the served version's detections."""
        clip_frame, detector = context.clips.get_frame(clip, index), context.detector
        frame_index = index if clip_frame.stream_index is None else clip_frame.stream_index
        frame = Frame(0, clip, frame_index, clip_frame.read_pixels(), position=clip_frame.position)
        result = context.class_filter.filter_result(detect_frame(frame, detector))
        if not clip_frame.is_upload:
            result = context.region_filter.filter_result(result)
        return create_frame_view(result, detector, _MAX_VIEW_SIDE)

    @router.post("/clips/{clip}/{index}/track")
    def track_object(clip: str, index: int, body: TrackRequest) -> TrackRecord:
        """Select an object by its box or by a point on it, guess its class, and track it through the clip."""
        clip_frame, detector = context.clips.get_frame(clip, index), context.detector
        images = [frame.read_pixels() for frame in context.clips.get_clip(clip).frames]
        if body.point:
            xyxy = select_proposal(*detector.propose_objects(images[index]), body.point)
        elif body.box:
            xyxy = clip_frame.clamp_box(body.box)
        embeddings = select_box_embeddings(detector.compute_queries(images[index]), xyxy[None])
        references = []
        for frame_index, box in ({index: xyxy} | track_box(images, index, xyxy)).items():
            thumbnail = encode_data_url(create_thumbnail(images[frame_index], box))
            references.append(BoxReference(clip=clip, index=frame_index, box=round_box(box), thumbnail=thumbnail))
        guesses = guess_class_names(detector, embeddings[0]) if len(embeddings) else []
        return TrackRecord(guesses=guesses, boxes=references)

    @router.get("/tray")
    def list_tray_groups(limit: Annotated[int, Query(ge=1)] = MAX_GROUPS) -> list[TrayGroupRecord]:
        """Return groups of similar unnamed objects, by descending sighting count."""
        return [
            TrayGroupRecord(
                id=group.id,
                sightings=group.sighting_count,
                guesses=guess_class_names(context.detector, group.centroid),
                objects=[
                    TrayObjectRecord(id=each.id, thumbnail=encode_data_url(each.thumbnail)) for each in group.objects
                ],
            )
            for group in context.tray.list_groups()[:limit]
        ]

    @router.delete("/tray/{group}", status_code=204)
    def dismiss_tray_group(group: int) -> None:
        """Remove a group, and collect no similar objects until the server restarts."""
        context.tray.dismiss_group(group)

    return router


def select_proposal(xyxy: np.ndarray, objectness: np.ndarray, point: tuple[float, float]) -> np.ndarray:
    """Return the box of `xyxy` [N, 4] with the highest `objectness` [N] among those that contain `point` (x, y)."""
    scores = objectness * ((xyxy[:, :2] <= point) & (xyxy[:, 2:] >= point)).all(1)
    if scores.max(initial=0) < _MIN_PROPOSAL_OBJECTNESS:
        raise RtiodError("no object was found at that point; drag a box around it")
    return xyxy[scores.argmax()]
