"""Health and Prometheus metrics of a running pipeline. Readers never block the pipeline."""

import shutil
import time
from collections import deque
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from statistics import fmean, median
from typing import Literal

import psutil
from prometheus_client import CollectorRegistry, Counter, Histogram, Info, ProcessCollector
from prometheus_client.core import GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from pydantic import BaseModel, Field

from rtiod_runtime.errors import escape_unprintable
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.serving.hot_reload import HotReloader
from rtiod_runtime.sources import Source
from rtiod_runtime.sources.cameras import STALL_SECONDS
from rtiod_runtime.sources.condition import FeedCondition
from rtiod_runtime.sources.gps import Locator
from rtiod_runtime.utils.cpu import get_usable_core_ids
from rtiod_runtime.utils.gpu_device import find_gpu, get_gpu_error

LOW_DISK_BYTES = 500_000_000
_RATE_WINDOW_SECONDS = 3.0
_BUCKETS = (0.005, 0.01, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5)  # of latency, in seconds


class SourceStatus(BaseModel):
    name: str
    state: Literal["waiting", "up", "down", "ended"] = Field(description="waiting: for its first frame")
    up: bool
    condition: FeedCondition = Field(description="The content of the frames that are arriving")
    frames: int
    skipped: int
    fps: float
    latency_ms: float | None = Field(description="From capture to detection: the median of the last few seconds")


class Health(BaseModel):
    status: Literal["ok", "degraded", "down"] = Field(description="down, with status 503, if no source delivers frames")
    vehicle_id: str
    model_version: int
    model_id: str
    problem: str | None = Field(description="Why the model directory's current version is not being served")
    gpu_unused: str | None = Field(description="Why the model runs on the CPU although the machine has a GPU")
    gps_fix: bool | None = Field(description="Whether gpsd reports a position; null without --gpsd")
    disk_free_bytes: int = Field(description="The minimum over the file systems of the model and the outputs")
    warnings: list[str] = Field(description="Black or frozen feeds, a lost GPS fix and low disk space")
    cpu_percent: float = Field(description="The load on the usable cores since the previous request")
    sources: list[SourceStatus]


@dataclass
class SourceMeter:
    name: str
    frame_count: int = 0
    skipped_count: int = 0
    condition: FeedCondition = "ok"
    # (monotonic time, latency), in seconds
    samples: deque[tuple[float, float]] = field(default_factory=lambda: deque(maxlen=1000))

    def get_status(self, now: float, has_ended: bool) -> SourceStatus:
        samples = list(self.samples.copy())
        # A slow camera may deliver fewer than two frames in the window.
        window = max([sample for sample in samples if now - sample[0] < _RATE_WINDOW_SECONDS], samples[-2:], key=len)
        interval = (window[-1][0] - window[0][0]) / (len(window) - 1) if len(window) > 1 else 0
        is_up = not has_ended and bool(window) and now - window[-1][0] < STALL_SECONDS
        return SourceStatus(
            name=self.name,
            state="ended" if has_ended else "up" if is_up else "down" if window else "waiting",
            up=is_up,
            condition=self.condition if is_up else "ok",
            frames=self.frame_count,
            skipped=self.skipped_count,
            fps=round(1 / interval, 2) if is_up and interval else 0,
            latency_ms=round(1000 * median(latency for _, latency in window), 1) if is_up else None,
        )


class Monitor(Collector):
    """Measures the results that `write` is given.

    ended_sources: the indices of the sources that have delivered their last frame.
    output_paths: files or directories whose file systems are checked for free space, besides the model's.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        reloader: HotReloader,
        ended_sources: Container[int] = (),
        vehicle_id: str = "",
        output_paths: Sequence[Path | None] = (),
        locator: Locator | None = None,
    ) -> None:
        self._meters = [SourceMeter(escape_unprintable(source.name)) for source in sources]  # JSON needs valid UTF-8
        self._reloader, self._ended_sources = reloader, ended_sources
        self._vehicle_id, self._locator = vehicle_id, locator
        self._disk_paths = [path.absolute() for path in (reloader.detector.version.path, *output_paths) if path]
        self.registry = registry = CollectorRegistry()
        self._frames = Counter("rtiod_frames", "Frames processed", ["source"], registry=registry)
        self._skipped_frames = Counter("rtiod_skipped_frames", "Frames dropped", ["source"], registry=registry)
        self._detections = Counter("rtiod_detections", "Detections reported", ["class"], registry=registry)
        self._latency = Histogram(
            "rtiod_latency_seconds", "From capture to detection", ["source"], registry=registry, buckets=_BUCKETS
        )
        Info("rtiod_vehicle", "The vehicle id", registry=registry).info({"vehicle_id": self._vehicle_id})
        ProcessCollector(registry=registry)
        registry.register(self)

    def write(self, result: FrameResult) -> None:
        frame, now = result.frame, time.monotonic()
        meter = self._meters[frame.source]
        self._frames.labels(meter.name).inc()
        self._skipped_frames.labels(meter.name).inc(frame.skipped_count - meter.skipped_count)
        self._latency.labels(meter.name).observe(now - frame.captured)
        for name in result.detections.names:
            self._detections.labels(name).inc()
        meter.frame_count += 1
        meter.skipped_count, meter.condition = frame.skipped_count, frame.condition
        meter.samples.append((now, now - frame.captured))

    def get_health(self) -> Health:
        detector, problem = self._reloader.detector, self._reloader.failure
        now = time.monotonic()
        sources = [meter.get_status(now, index in self._ended_sources) for index, meter in enumerate(self._meters)]
        gpu_unused, free_bytes = self._explain_unused_gpu(), self._measure_free_bytes()
        gps_fix = self._locator.has_fix if self._locator else None
        warnings = [
            f"The feed of {source.name} is {source.condition}" for source in sources if source.condition != "ok"
        ]
        if gps_fix is False:
            warnings.append("There is no GPS fix, so events have no position")
        if free_bytes < LOW_DISK_BYTES:
            warnings.append(f"Disk space is low: {free_bytes // 10**6} MB free")
        is_failing = any(source.state in ("waiting", "down") for source in sources)
        is_degraded = is_failing or warnings or problem or (gpu_unused and detector.rejected_backends)
        is_down = bool(sources) and not any(source.up for source in sources)
        return Health(
            status="down" if is_down else "degraded" if is_degraded else "ok",
            vehicle_id=self._vehicle_id,
            model_version=detector.version.number,
            model_id=detector.model_id,
            problem=problem,
            gpu_unused=gpu_unused,
            gps_fix=gps_fix,
            disk_free_bytes=free_bytes,
            warnings=warnings,
            cpu_percent=_measure_cpu_percent(),
            sources=sources,
        )

    def summarize_sources(self) -> dict[str, str]:
        """Return each source's condition if it is faulty, else its state."""
        return {
            each.name: each.state if each.condition == "ok" else each.condition for each in self.get_health().sources
        }

    def collect(self) -> Iterator[Metric]:
        """Yield the health as Prometheus gauges."""
        health = self.get_health()
        for name, description, value in (
            ("model_version", "The served version", health.model_version),
            ("gpu_unused", "Whether a GPU is present and idle", bool(health.gpu_unused)),
            ("disk_free_bytes", "Free space for the model and the outputs", health.disk_free_bytes),
            ("disk_low", "Whether disk space is low", health.disk_free_bytes < LOW_DISK_BYTES),
            ("gps_fix", "Whether gpsd reports a position", health.gps_fix),
        ):
            yield GaugeMetricFamily(f"rtiod_{name}", description, value)
        for condition in ("up", "black", "frozen"):
            gauge = GaugeMetricFamily(f"rtiod_source_{condition}", f"Whether it is {condition}", labels=["source"])
            for name, source in {source.name: source for source in health.sources}.items():
                gauge.add_metric([name], condition in (source.state, source.condition))
            yield gauge

    def _explain_unused_gpu(self) -> str | None:
        detector = self._reloader.detector
        if detector.backend_config.on_gpu or not (find_gpu() or get_gpu_error()):
            return None
        return f"The GPU is not in use: {'; '.join(detector.rejected_backends) or 'a CPU backend was chosen'}"

    def _measure_free_bytes(self) -> int:
        """An output may not exist yet, so its nearest existing parent directory is measured."""
        directories = (next(filter(Path.is_dir, (path, *path.parents))) for path in self._disk_paths)
        return min(shutil.disk_usage(directory).free for directory in directories)


def _measure_cpu_percent() -> float:
    loads, usable_cores = psutil.cpu_percent(percpu=True), get_usable_core_ids()
    return round(fmean([load for core, load in enumerate(loads) if core in usable_cores] or loads), 1)
