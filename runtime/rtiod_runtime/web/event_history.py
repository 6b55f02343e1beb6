"""The most recent events, with their crops, kept in memory for review."""

from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from threading import Lock
from typing import Annotated

import numpy as np
from pydantic import BaseModel, BeforeValidator, Field, FiniteFloat, PositiveInt

from rtiod_runtime.events.event import ObjectEvent
from rtiod_runtime.sources.fix import parse_timestamp
from rtiod_runtime.web.errors import NotFoundError
from rtiod_runtime.web.schemas import Xyxy
from rtiod_runtime.web.teaching.examples import ObjectCrop

MAX_EVENTS = 5000
_MAX_FRAME_SIDE = 16384  # teaching allocates a frame of the record's size

# A file name may not be UTF-8, and an unnamed object's class is null.
_Text = Annotated[str, BeforeValidator(lambda text: str(text or "").encode(errors="replace").decode())]


class EventRecord(BaseModel):
    """The fields of an event's record that review uses."""

    id: str
    name: _Text = Field(alias="class", description="Empty if unnamed")
    score: FiniteFloat
    source: _Text
    time: FiniteFloat = Field(description="Unix seconds at which the object was recorded")
    latitude: FiniteFloat | None = None
    longitude: FiniteFloat | None = None
    box: Xyxy
    crop_box: Xyxy | None = Field(default=None, description="The region of the frame that the crop shows")
    frame_size: tuple[PositiveInt, PositiveInt] | None = None


@dataclass(frozen=True)
class StoredEvent:
    record: EventRecord
    crop: bytes  # a JPEG; empty if the file was deleted

    def to_object_crop(self) -> ObjectCrop | None:
        """Return None if the crop is missing, or cannot be located in a frame."""
        record = self.record
        if self.crop and record.crop_box and record.frame_size and max(record.frame_size) <= _MAX_FRAME_SIDE:
            left, top, right, bottom = np.clip(record.crop_box, 0, record.frame_size * 2).round().astype(int)
            if left < right and top < bottom:
                return ObjectCrop(self.crop, np.s_[top:bottom, left:right], record.frame_size, np.array(record.box))
        return None


class EventHistory:
    """Thread-safe. Keeps the newest `MAX_EVENTS` ended events, starting with `initial_events`."""

    def __init__(self, initial_events: Iterable[ObjectEvent] = ()) -> None:
        self._lock = Lock()
        self._events: dict[str, StoredEvent] = {}
        self.stamp = 0  # changes with every event
        for event in initial_events:
            with suppress(ValueError):  # a record that the user has edited must not prevent serving
                self.write(event)

    def write(self, event: ObjectEvent) -> None:
        if event.record.get("status", "ended") != "ended":
            return
        record = EventRecord.model_validate(event.record)
        # For a recording, `time` is when it was processed; these fields state when it was captured.
        if capture_time := event.record.get("capture_time") or event.record.get("gps_time"):
            record.time = parse_timestamp(str(capture_time))
        with self._lock:
            self._events[record.id] = StoredEvent(record, event.crop)
            if len(self._events) > MAX_EVENTS:
                del self._events[next(iter(self._events))]
            self.stamp += 1

    def list_events(self) -> list[StoredEvent]:
        """Return the events, newest first."""
        with self._lock:
            return sorted(self._events.values(), key=lambda event: -event.record.time)

    def get_event(self, event_id: str) -> StoredEvent:
        if not (event := self._events.get(event_id)):
            raise NotFoundError(f"there is no event {event_id}; /events lists the recent ones")
        return event
