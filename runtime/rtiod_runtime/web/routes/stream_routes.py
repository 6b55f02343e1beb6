"""Routes for detection, live frames, health and metrics."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Annotated, Any

from fastapi import APIRouter, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse, StreamingResponse
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from pydantic import BaseModel, Field

from rtiod_runtime.errors import BusyError
from rtiod_runtime.serving.monitor import Health
from rtiod_runtime.serving.pipeline import detect_frame
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.utils.drawing import annotate_frame
from rtiod_runtime.utils.images import decode_image_bytes, encode_image
from rtiod_runtime.web.authentication import has_write_access
from rtiod_runtime.web.context import ServerContext
from rtiod_runtime.web.errors import NotFoundError
from rtiod_runtime.web.frame_views import FrameView, create_frame_view
from rtiod_runtime.web.schemas import DetectionRecord
from rtiod_runtime.web.uploads import IMAGE_REQUEST_BODY, MAX_UPLOAD_PIXELS, read_uploaded_image

MAX_DETECTION_STREAMS = 128
_MAX_CONCURRENT_UPLOADS = 2
_MAX_BACKLOG_LINES = 256
_SHUTDOWN_POLL_SECONDS = 0.5
_PREVIEW_SIDE = 960


class FrameRecord(BaseModel):
    source: str
    frame: int
    time: float = Field(description="Unix seconds at which the frame was read")
    position: float | None = Field(default=None, description="Seconds from the start of a video file")
    capture_time: str | None = Field(default=None, description="ISO 8601, if the file states a recording time")
    model_version: int
    model_id: str
    detections: list[DetectionRecord]


class AccessRecord(BaseModel):
    may_write: bool
    read_only: str | None = Field(description="Why no client may write. If null, the write token grants access")


class _JsonLinesResponse(StreamingResponse):
    media_type = "application/x-ndjson"


class _JpegResponse(Response):
    media_type = "image/jpeg"


def create_stream_router(context: ServerContext) -> APIRouter:
    router, monitor = APIRouter(tags=["stream"]), context.monitor
    upload_semaphore = asyncio.Semaphore(_MAX_CONCURRENT_UPLOADS)
    cached_views: dict[int, FrameView] = {}  # the latest of each source, shared by all clients

    @router.post(
        "/detect", response_model=FrameRecord, response_model_exclude_none=True, openapi_extra=IMAGE_REQUEST_BODY
    )
    async def detect_objects(
        request: Request, threshold: Annotated[float | None, Query(ge=0, le=1)] = None
    ) -> dict[str, Any]:
        """Detect objects in one image."""

        def create_record(content: bytes) -> dict[str, Any]:
            frame = Frame(0, "upload", 0, decode_image_bytes(content, "the upload", MAX_UPLOAD_PIXELS))
            return context.class_filter.filter_result(detect_frame(frame, context.detector, threshold)).record()

        async with upload_semaphore:
            return await run_in_threadpool(create_record, await read_uploaded_image(request))

    @router.get("/detections", response_class=_JsonLinesResponse, responses={200: {"model": FrameRecord}})
    async def stream_detections() -> StreamingResponse:
        """Stream one JSON line for each new frame. A client that falls behind loses its oldest lines."""
        if len(context.subscribers) >= MAX_DETECTION_STREAMS:
            raise BusyError(f"{MAX_DETECTION_STREAMS} clients are reading /detections already; close one")
        return _JsonLinesResponse(_generate_lines(context))

    @router.get("/sources/{number}/frame.jpg", response_class=_JpegResponse)
    def get_annotated_frame(number: int) -> Response:
        """Return a source's latest frame with its boxes drawn. Sources count from 0, in the order of /health."""
        if not (result := context.latest_results.get(number)):
            raise NotFoundError(f"source {number} has delivered no frame")
        return _JpegResponse(encode_image(annotate_frame(result.frame.pixels, result.detections, _PREVIEW_SIDE)))

    @router.get("/sources/{number}/view", response_model=FrameView, responses={204: {"description": "No newer frame"}})
    def get_source_view(number: int, after: int | None = None) -> FrameView | Response:
        """Return a source's latest frame and its boxes as data, unless its index equals `after`."""
        if not 0 <= number < len(context.sources):
            raise NotFoundError(f"there is no source {number}; /health lists the sources")
        if not (results := context.frame_buffer.get_results(number)) or results[-1].frame.index == after:
            return Response(status_code=204)
        if number not in cached_views or cached_views[number].frame != results[-1].frame.index:
            cached_views[number] = create_frame_view(results[-1], context.detector, _PREVIEW_SIDE)
        return cached_views[number]

    # A coroutine, so that it responds even when the thread pool is saturated.
    @router.get("/health", responses={503: {"model": Health}})
    async def get_health(response: Response) -> Health:
        """Return the state of each source, the GPS receiver and the disk."""
        health = monitor.get_health()
        response.status_code = 503 if health.status == "down" else 200
        return health

    @router.get("/metrics", response_class=PlainTextResponse)
    def get_metrics() -> Response:
        """Return the metrics in Prometheus's text format."""
        return Response(generate_latest(monitor.registry), media_type=CONTENT_TYPE_LATEST)

    @router.get("/access")
    def get_access(request: Request) -> AccessRecord:
        """Return whether this client may use the teaching routes."""
        listener = context.listener
        return AccessRecord(may_write=has_write_access(listener, request), read_only=listener.read_only_reason)

    return router


async def _generate_lines(context: ServerContext) -> AsyncIterator[str]:
    loop, backlog = asyncio.get_running_loop(), asyncio.Queue[str](_MAX_BACKLOG_LINES)

    def enqueue_line(line: str) -> None:
        if backlog.full():
            backlog.get_nowait()
        backlog.put_nowait(line)

    def receive_line(line: str) -> None:
        loop.call_soon_threadsafe(enqueue_line, line)

    context.subscribers.add(receive_line)
    try:
        while not context.shutdown.is_set():
            with suppress(asyncio.TimeoutError):
                yield await asyncio.wait_for(backlog.get(), _SHUTDOWN_POLL_SECONDS)
    finally:
        context.subscribers.discard(receive_line)
