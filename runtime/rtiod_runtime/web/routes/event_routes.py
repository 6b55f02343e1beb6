"""The route that lists events for review. A review is submitted through POST /teach."""

import math
from collections import Counter
from typing import Annotated

from fastapi import APIRouter, Query
from pydantic import BaseModel, Field

from rtiod_runtime.updates.jobs import EventReview
from rtiod_runtime.web.context import ServerContext
from rtiod_runtime.web.event_history import EventRecord, StoredEvent
from rtiod_runtime.web.frame_views import encode_data_url

_MAX_PAGE_SIZE = 200


class ReviewableEvent(EventRecord):
    crop: str | None = Field(description="A JPEG as a data URL; null if the file was deleted")
    teachable: bool = Field(description="Whether POST /teach accepts this event")
    review: EventReview | None = Field(description="The latest review that still applies")


class EventPosition(BaseModel):
    id: str
    index: int = Field(description="The event's offset in the filtered list")
    name: str = Field(serialization_alias="class")
    latitude: float
    longitude: float


class ClassCount(BaseModel):
    name: str
    count: int


class EventListing(BaseModel):
    events: list[ReviewableEvent] = Field(description="One page of the matching events, newest first")
    total: int = Field(description="The number of matching events")
    positions: list[EventPosition] = Field(description="Of every matching event that has one")
    classes: list[ClassCount] = Field(description="Counted over all events, ignoring the filters")


def create_event_router(context: ServerContext) -> APIRouter:
    router = APIRouter(tags=["events"])

    @router.get("/events")
    def list_events(
        class_name: Annotated[str | None, Query(alias="class", description="Empty for unnamed objects")] = None,
        since: Annotated[float, Query(description="Unix seconds, inclusive")] = 0,
        until: Annotated[float | None, Query(description="Unix seconds, inclusive")] = None,
        limit: Annotated[int, Query(ge=1, le=_MAX_PAGE_SIZE)] = 50,
        offset: Annotated[int, Query(ge=0)] = 0,
    ) -> EventListing:
        """Return recent events, filtered by class and time."""
        all_events = context.event_history.list_events()
        events = [event for event in all_events if class_name in (None, event.record.name)]
        events = [event for event in events if since <= event.record.time <= (math.inf if until is None else until)]
        reviews = {
            event_id: review
            for job in context.update_queue.list_jobs(include_reviews=True)
            if job.state == "done" and not job.undone
            for event_id, review in job.event_reviews.items()
        }
        class_counts = Counter(event.record.name for event in all_events)
        return EventListing(
            events=[_describe_event(event, reviews.get(event.record.id)) for event in events[offset : offset + limit]],
            total=len(events),
            positions=[
                EventPosition(
                    id=record.id, index=index, name=record.name, latitude=record.latitude, longitude=record.longitude
                )
                for index, record in enumerate(event.record for event in events)
                if record.latitude is not None and record.longitude is not None
            ],
            classes=[ClassCount(name=name, count=count) for name, count in sorted(class_counts.items())],
        )

    return router


def _describe_event(event: StoredEvent, review: EventReview | None) -> ReviewableEvent:
    crop = encode_data_url(event.crop) if event.crop else None
    is_teachable = event.to_object_crop() is not None
    return ReviewableEvent(**event.record.model_dump(by_alias=True), crop=crop, teachable=is_teachable, review=review)
