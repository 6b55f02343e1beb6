"""Connects sources, the current model version and outputs for `rtiod serve`."""

import gc
import time
from collections.abc import Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from pathlib import Path
from threading import Event, Thread
from typing import Any

import numpy as np

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.events.collector import EventCollector
from rtiod_runtime.events.event import EventSink
from rtiod_runtime.events.files import EventFile, read_events
from rtiod_runtime.fleet.service import FleetService
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import ModelDirectory, ModelPath
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.outputs.annotated import open_video_output
from rtiod_runtime.outputs.detection_files import open_detections_output
from rtiod_runtime.outputs.frame_sampling import FrameSampler
from rtiod_runtime.outputs.record_file import find_live_source
from rtiod_runtime.outputs.result import FrameResult, Output
from rtiod_runtime.serving.background_sampling import BackgroundSampler
from rtiod_runtime.serving.blur_detector import open_image_blur
from rtiod_runtime.serving.class_filter import ClassFilter, add_requested_meanings
from rtiod_runtime.serving.hot_reload import HotReloader
from rtiod_runtime.serving.pipeline import detect_frames, track_results
from rtiod_runtime.serving.region_filter import RegionFilter
from rtiod_runtime.sources.factory import open_sources
from rtiod_runtime.sources.feed import FrameFeed
from rtiod_runtime.sources.files import list_input_paths
from rtiod_runtime.sources.gps import open_locator
from rtiod_runtime.updates.update_queue import UpdateQueue
from rtiod_runtime.utils.backend_config import BackendChoice, Precision
from rtiod_runtime.utils.cpu import MAX_WORKERS, split_cores
from rtiod_runtime.utils.output_paths import OutputGuard
from rtiod_runtime.utils.progress import print_message
from rtiod_runtime.utils.vehicle_id import resolve_vehicle_id
from rtiod_runtime.web.listener import Listener
from rtiod_runtime.web.unnamed_objects import find_unnamed_objects

_JOIN_TIMEOUT_SECONDS = 5  # the reloader may be minutes into building an engine


@dataclass(frozen=True, kw_only=True)
class ServeOptions:
    """The parsed options of `rtiod serve`."""

    threshold: float | None = None
    backend: BackendChoice = "auto"
    precision: Precision | None = None
    classes: Sequence[str] = ()
    zones: Sequence[str] = ()
    min_box_size: float = 0
    loop: bool = False
    realtime: bool = False
    stride: int = 1
    time_scale: float | None = None
    out: Path | None = None
    video: Path | None = None
    events: Path | None = None
    mqtt: str | None = None
    unnamed_events: bool = False
    gpx: Path | None = None
    gpx_offset: float = 0
    gpsd: str | None = None
    keep_frames: int = 0
    blur_classes: Sequence[str] = ()
    max_output_bytes: int | None = None
    vehicle_id: str | None = None
    fleet: FleetService | None = None
    listener: Listener | None = None
    update_seconds: float | None = None
    update_minutes: float | None = None


def serve(addresses: Sequence[str], model: ModelPath = None, *, stop: Event | None = None, **options: Any) -> None:
    """Run until the sources end or `stop` is set. `options` are the fields of `ServeOptions`."""
    server = _Server(addresses, model, ServeOptions(**options), stop or Event())
    with ExitStack() as services, ExitStack() as outputs:  # outputs close first, so that no service delays them
        server.open_outputs(outputs)
        server.load_model()
        server.start_services(services)
        server.process_frames(outputs)
    server.raise_for_undelivered_events()


class _Server:
    """Every input and output is validated before the model is loaded. Slow imports happen only where needed."""

    def __init__(self, addresses: Sequence[str], model: ModelPath, options: ServeOptions, stop: Event) -> None:
        if not (addresses or options.listener or options.fleet):
            raise RtiodError("there is nothing to serve; give a source, or --port for the HTTP API alone")
        exports_events = options.events or options.mqtt
        if (options.gpx or options.gpsd or options.unnamed_events) and not (exports_events or options.listener):
            raise RtiodError("--gpx, --gpsd and --unnamed-events apply to events; add --events FILE or --mqtt URL")
        self._options, self._stop, self._directory = options, stop, ModelDirectory.open(model)
        manifest = add_requested_meanings(self._directory.read_version(), options.classes).manifest
        self._class_filter = ClassFilter(options.classes, manifest.class_names)
        self._region_filter = RegionFilter(options.zones, options.min_box_size)
        self._vehicle_id = resolve_vehicle_id(options.vehicle_id)
        # An object may span two clips, so events need one timeline. Paced or looped files simulate separate cameras.
        join_files = bool(options.gpx or (exports_events and not (options.loop or options.realtime)))
        input_size = manifest.preprocessing.width, manifest.preprocessing.height
        self._sources = sources = open_sources(addresses, input_size, join_files)
        self._feed = FrameFeed(sources, stop, options.loop, options.realtime, options.stride, options.time_scale)
        self._locator = open_locator(
            sources, options.gpx, options.gpx_offset, options.gpsd, options.realtime, stop, options.time_scale
        )
        self._outputs: list[Output] = []
        self._event_sinks: list[EventSink] = []

    def open_outputs(self, cleanup: ExitStack) -> None:
        options, sources, max_bytes = self._options, self._sources, self._options.max_output_bytes
        guard = OutputGuard([*list_input_paths(sources), self._directory.path, options.gpx])
        append = self._has_live_source  # a camera's results cannot be reproduced, so a restart keeps them
        self._outputs.append(cleanup.enter_context(open_detections_output(options.out, guard, append, (), max_bytes)))
        self._blur = open_image_blur(self._directory, options.blur_classes, options.backend)
        if options.video:
            video_output = open_video_output(options.video, sources, guard, max_bytes, self._blur)
            self._outputs.append(cleanup.enter_context(video_output))
        self._event_file, self._publisher = None, None
        if options.events:
            self._event_file = cleanup.enter_context(closing(EventFile(options.events, guard, append, max_bytes)))
            self._event_sinks.append(self._event_file.write)
        if options.mqtt:
            from rtiod_runtime.events.mqtt import MqttPublisher

            self._publisher = cleanup.enter_context(closing(MqttPublisher(options.mqtt, self._vehicle_id)))
            self._event_sinks.append(self._publisher.write)

    def load_model(self) -> None:
        if self._options.listener:  # overlap half a second of imports with loading the model
            Thread(target=import_module, args=("rtiod_runtime.web.server",)).start()
        is_paced = self._has_live_source() or self._options.realtime or not self._sources
        self._worker_count, self._thread_count = split_cores(len(self._sources) if is_paced else MAX_WORKERS)
        self._reloader = HotReloader(self._directory, self._load_detector, self._stop)
        if self._reloader.detector.backend_config.on_gpu:  # concurrent calls share a batch
            self._worker_count = max(self._worker_count, len(self._sources))

    def start_services(self, cleanup: ExitStack) -> None:
        """Start the background threads, the MQTT clients and the web server. `cleanup` stops them."""
        options, fleet, sources, reloader = self._options, self._options.fleet, self._sources, self._reloader
        update_queue = UpdateQueue(self._directory, options.update_seconds, options.update_minutes, self._stop)
        for thread in (reloader, update_queue):
            thread.start()
            cleanup.callback(thread.join, timeout=_JOIN_TIMEOUT_SECONDS)
        cleanup.callback(self._stop.set)
        if not (options.listener or self._publisher or fleet):
            return
        from rtiod_runtime.serving.monitor import Monitor

        paths = [options.out, options.video, options.events]
        monitor = Monitor(sources, reloader, self._feed.ended_sources, self._vehicle_id, paths, self._locator)
        self._outputs.append(monitor.write)
        if self._publisher:
            self._publisher.connect(monitor.registry, lambda: monitor.get_health().model_dump(mode="json"))
        if fleet:
            cleanup.enter_context(fleet.run_in_background(monitor.summarize_sources))
        if not options.listener:
            return
        from rtiod_runtime.web.context import ServerContext
        from rtiod_runtime.web.event_history import MAX_EVENTS, EventHistory
        from rtiod_runtime.web.server import run_web_server

        # A run over files replaces the events of an earlier one.
        keeps_events = options.events and (not sources or self._has_live_source() or find_live_source(options.events))
        context = ServerContext(
            options.listener,
            self._directory,
            sources,
            reloader,
            update_queue,
            monitor,
            EventHistory(read_events(options.events, MAX_EVENTS) if options.events and keeps_events else ()),
            self._class_filter,
            self._region_filter,
            fleet.get_status if fleet else None,
        )
        cleanup.enter_context(run_web_server(context))
        self._outputs.append(context.write)
        self._event_sinks.append(context.event_history.write)

    def process_frames(self, cleanup: ExitStack) -> None:
        options = self._options
        while not self._sources and not self._stop.wait(0.2):
            pass
        samplers = [cleanup.enter_context(closing(BackgroundSampler(self._directory, self._get_detector))).write]
        if options.keep_frames:
            frame_sampler = FrameSampler(self._directory, options.keep_frames, self._blur)
            samplers.append(cleanup.enter_context(closing(frame_sampler)).write)
        collector = EventCollector(
            self._event_sinks,
            self._locator,
            self._class_filter.matches,
            vehicle_id=self._vehicle_id,
            blur=self._blur,
            find_unnamed=self._find_unnamed_boxes if options.unnamed_events else None,
        )
        cleanup.callback(collector.close)
        gc.freeze()  # a full collection would pause the stream to traverse every module
        results = cleanup.enter_context(closing(detect_frames(self._feed, self._get_detector, self._worker_count)))
        frame_count, start_time = 0, time.monotonic()
        for result in track_results(results):
            if self._event_file and not frame_count:
                self._event_file.open()
            frame_count += 1
            self._reloader.frame_sizes[result.frame.source] = result.frame.size
            in_region = self._region_filter.filter_result(result)
            reported = self._class_filter.filter_result(in_region)
            for write_result in self._outputs:
                write_result(reported)
            if self._event_sinks:  # the collector applies the class filter itself, to each track's vote
                collector.write(in_region)
            for sample_result in samplers:  # training data must omit no object
                sample_result(result)
        rate = frame_count / (time.monotonic() - start_time)
        print_message(f"{frame_count} frames at {rate:.1f} a second; {self._feed.skipped_count} skipped.")

    def raise_for_undelivered_events(self) -> None:
        if self._publisher and not (self._has_live_source() or self._options.loop):
            self._publisher.raise_for_undelivered()

    def _has_live_source(self) -> bool:
        return any(source.live for source in self._sources)

    def _get_detector(self) -> VersionDetector:
        return self._reloader.detector

    def _load_detector(self, version: Version) -> VersionDetector:
        """Detect every class, since a track's class is a vote, unless that would run the general network in vain."""
        options = self._options
        create_detector = partial(
            VersionDetector,
            self._directory.path,
            options.threshold,
            version=add_requested_meanings(version, options.classes),
            precision=options.precision,
            threads=self._thread_count,
            backend=options.backend,
            batch_size=max(1, len(self._sources)),
        )
        detector = create_detector()
        names = {detector.classes[label] for label in detector.object_detector.labels}
        if not names or options.keep_frames or options.unnamed_events or any(map(self._class_filter.matches, names)):
            return detector
        return create_detector(select_class=lambda name: name not in names)

    def _find_unnamed_boxes(self, result: FrameResult) -> tuple[np.ndarray, np.ndarray]:
        """Return the boxes [N, 4] and scores [N] of the proposals that have no class and pass the region filter."""
        objects = find_unnamed_objects(result, self._get_detector())
        xyxy = np.array([unnamed.xyxy for unnamed in objects]).reshape(-1, 4)
        mask = self._region_filter.compute_mask(xyxy, result.frame.size)
        return xyxy[mask], np.array([unnamed.score for unnamed in objects])[mask]
