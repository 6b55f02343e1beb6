"""The state that the routes share."""

import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from threading import Event

from rtiod_runtime.fleet.status import FleetStatus
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.serving.class_filter import ClassFilter
from rtiod_runtime.serving.hot_reload import HotReloader
from rtiod_runtime.serving.monitor import Monitor
from rtiod_runtime.serving.region_filter import RegionFilter
from rtiod_runtime.sources import Source
from rtiod_runtime.updates.update_queue import UpdateQueue
from rtiod_runtime.web.event_history import EventHistory
from rtiod_runtime.web.frame_buffer import FrameBuffer
from rtiod_runtime.web.listener import Listener
from rtiod_runtime.web.schemas import Guide
from rtiod_runtime.web.teaching.clips import ClipCache
from rtiod_runtime.web.teaching.tray import Tray


@dataclass
class ServerContext:
    """The components of a running `serve`. `write` passes each of the pipeline's results to the routes."""

    listener: Listener
    directory: ModelDirectory
    sources: Sequence[Source]
    reloader: HotReloader
    update_queue: UpdateQueue
    monitor: Monitor
    event_history: EventHistory
    class_filter: ClassFilter
    region_filter: RegionFilter
    get_fleet_status: Callable[[], FleetStatus] | None = None
    guide: Guide | None = None
    clips: ClipCache = field(default_factory=ClipCache)
    tray: Tray = field(default_factory=Tray)
    subscribers: set[Callable[[str], object]] = field(default_factory=set)  # of JSON lines; they must not block
    latest_results: dict[int, FrameResult] = field(default_factory=dict)  # by source index
    shutdown: Event = field(default_factory=Event)
    server_id: str = field(default_factory=lambda: secrets.token_hex(8))

    def __post_init__(self) -> None:
        self._is_writable = not self.listener.read_only_reason
        self.frame_buffer = FrameBuffer(len(self.sources), keep_history=self._is_writable)

    @property
    def detector(self) -> VersionDetector:
        return self.reloader.detector

    def write(self, result: FrameResult) -> None:
        self.latest_results[result.frame.source] = result
        self.frame_buffer.add_result(result)
        if self._is_writable:
            self.tray.collect_objects(result, self.detector)
        if subscribers := self.subscribers.copy():
            line = result.to_json_line()
            for subscriber in subscribers:
                subscriber(line)
