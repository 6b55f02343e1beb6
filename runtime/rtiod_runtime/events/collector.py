"""Turns tracked detections into one event for each physical object."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Literal

import numpy as np

from rtiod_runtime.events.event import EventSink, ObjectEvent
from rtiod_runtime.events.track_summary import Observation, TrackSummary, View
from rtiod_runtime.events.unnamed import UnnamedObjectFinder, UnnamedTracker
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.outputs.blur import NO_BLUR, ImageBlur
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.sources.gps import Locator
from rtiod_runtime.tracking.motion import is_clipped
from rtiod_runtime.utils.images import encode_image

_CLIPPED_WEIGHT = 0.2
_MAX_PENDING_WRITES = 256


class EventCollector:
    """A pipeline output that writes to `sinks` in order, on another thread.

    class_filter: whether to report a class. It is applied to a track's voted class.
    """

    def __init__(
        self,
        sinks: Sequence[EventSink],
        locator: Locator | None = None,
        class_filter: Callable[[str], bool] = bool,
        *,
        vehicle_id: str = "",
        blur: ImageBlur = NO_BLUR,
        find_unnamed: UnnamedObjectFinder | None = None,
    ) -> None:
        self._sinks, self._locator, self._class_filter, self._blur = sinks, locator, class_filter, blur
        self._vehicle_id = vehicle_id
        self._unnamed_tracker = UnnamedTracker(find_unnamed) if find_unnamed else None
        self._named: dict[int, TrackSummary] = {}
        self._unnamed: dict[int, TrackSummary] = {}
        self._executor = ThreadPoolExecutor(1)
        self._pending_writes: deque[Future[None]] = deque()

    def write(self, result: FrameResult) -> None:
        self._add_detections(result.frame, result.detections, are_named=True)
        self._end_tracks(self._named, result.ended_tracks)
        if self._unnamed_tracker:
            detections, named_tracks, ended_tracks = self._unnamed_tracker.update(result)
            self._add_detections(result.frame, detections, are_named=False)
            for track_id in named_tracks:
                self._unnamed.pop(track_id, None)
            self._end_tracks(self._unnamed, ended_tracks)
        pending = self._pending_writes
        while pending and (pending[0].done() or len(pending) > _MAX_PENDING_WRITES):
            pending.popleft().result()

    def close(self) -> None:
        for summaries in (self._named, self._unnamed):
            self._end_tracks(summaries, list(summaries))
        self._executor.shutdown()
        for write in self._pending_writes:
            write.result()

    def _add_detections(self, frame: Frame, detections: Detections, are_named: bool) -> None:
        if not len(detections) or detections.track_ids is None:
            return
        # Large, unclipped views are classified most reliably, so they weigh most in the vote.
        weights = detections.scores * (detections.xyxy[:, 2:] - detections.xyxy[:, :2]).prod(1)
        weights *= np.where(is_clipped(detections.xyxy, frame.size), _CLIPPED_WEIGHT, 1)
        names = detections.names if are_named else [None] * len(detections)
        observations = map(Observation, names, detections.scores.tolist(), detections.xyxy.tolist(), weights.tolist())
        summaries = self._named if are_named else self._unnamed
        for track_id, observation in zip(detections.track_ids.tolist(), observations, strict=True):
            if track_id not in summaries:
                summaries[track_id] = TrackSummary(track_id if are_named else None, frame, observation.box)
            summary = summaries[track_id]
            summary.add_observation(frame, observation, detections.model_id, self._blur)
            # An unnamed object may still be named, so it is reported only when it ends.
            if are_named and summary.is_confirmed and not summary.is_reported:
                summary.is_reported = self._report_event(summary, "confirmed")

    def _end_tracks(self, summaries: dict[int, TrackSummary], track_ids: Iterable[int]) -> None:
        for track_id in track_ids:
            if (summary := summaries.pop(track_id, None)) and summary.is_confirmed:
                self._report_event(summary, "ended")

    def _report_event(self, summary: TrackSummary, status: Literal["confirmed", "ended"]) -> bool:
        """Queue an event, and return whether its class passed the filter."""
        view = summary.best_view
        if view.observation.name is not None and not self._class_filter(view.observation.name):
            return False
        record = {"status": status, **summary.to_record(), "vehicle_id": self._vehicle_id}
        self._pending_writes.append(self._executor.submit(self._write_event, record, view))
        return True

    def _write_event(self, record: dict[str, Any], view: View) -> None:
        if self._locator and (fix := self._locator.locate(view.frame)):
            record |= fix.to_record()
        event = ObjectEvent(record, encode_image(view.crop))
        for write_event in self._sinks:
            write_event(event)
