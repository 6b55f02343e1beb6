"""Measures latency by stage, in a process of its own that imports only what `serve` does."""

import multiprocessing
import resource
import sys
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from itertools import islice, pairwise
from pathlib import Path
from threading import Event
from typing import NamedTuple

import numpy as np

from rtiod_runtime.inference.detector import VersionDetector, map_queries_to_frame, prepare_backend_input
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.serving.pipeline import detect_frames, track_results
from rtiod_runtime.sources import Source
from rtiod_runtime.sources.feed import Frame, FrameFeed, repeat_captures
from rtiod_runtime.sources.files import open_file_source, raise_for_bad_files
from rtiod_runtime.utils.backend_config import BackendName, Precision

STAGES = ("decode", "preprocess", "model", "postprocess", "output")
_WARM_UP_FRAMES = 10


class Percentiles(NamedTuple):
    """Milliseconds."""

    p50: float
    p95: float
    p99: float
    worst: float

    @classmethod
    def from_seconds(cls, seconds: Sequence[float]) -> "Percentiles":
        return cls(*np.percentile(1000 * np.array(seconds), (50, 95, 99, 100)).round(2).tolist())


@dataclass(frozen=True)
class Latency:
    stages: dict[str, Percentiles]
    frame: Percentiles  # all the stages, one after another
    capture_to_detection: Percentiles  # through the serve pipeline, from a source paced like a camera
    startup_seconds: float  # a new process, its imports, loading and the first frame
    peak_megabytes: int

    @property
    def fps(self) -> float:
        """The frame rate at the 95th percentile of latency."""
        return 1000 / self.frame.p95


def measure_latency(
    model: Path, version: Version, backend: BackendName, precision: Precision, frames: Path, count: int
) -> Latency:
    """`frames` is a video or a directory of images. The export must be in the cache."""
    # A child of the fork server inherits neither this process's imports nor its peak memory.
    with ProcessPoolExecutor(1, multiprocessing.get_context("forkserver")) as pool:
        return pool.submit(_measure, time.monotonic(), model, version, backend, precision, frames, count).result()


def _measure(
    start_time: float,
    model: Path,
    version: Version,
    backend: BackendName,
    precision: Precision,
    frames: Path,
    count: int,
) -> Latency:
    source, detector = (
        open_file_source(frames),
        VersionDetector(model, version=version, precision=precision, backend=backend),
    )
    stage_times = _time_stages(detector, source)
    next(stage_times, None)
    startup = time.monotonic() - start_time
    rows = list(islice(stage_times, _WARM_UP_FRAMES, _WARM_UP_FRAMES + count))
    raise_for_bad_files([source])

    feed = FrameFeed([source], Event(), loop=True, realtime=True)
    with closing(detect_frames(feed, lambda: detector, worker_count=1)) as results:
        delays = [time.monotonic() - result.frame.captured for result in islice(track_results(results), count)]
    return Latency(
        {
            stage: Percentiles.from_seconds(column)
            for stage, column in zip(STAGES, zip(*rows, strict=True), strict=True)
        },
        Percentiles.from_seconds(list(map(sum, rows))),
        Percentiles.from_seconds(delays),
        round(startup, 2),
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> (20 if sys.platform == "darwin" else 10),
    )


def _time_stages(detector: VersionDetector, source: Source) -> Iterator[list[float]]:
    """Yield each frame's seconds by stage. Backends are synchronous; the general network counts as "model"."""
    preprocessing = detector.version.manifest.preprocessing
    timestamps = [time.perf_counter()]
    for capture in repeat_captures(source, Event()):
        timestamps.append(time.perf_counter())
        image = prepare_backend_input(pixels := capture.pixels, detector.backend, preprocessing)
        timestamps.append(time.perf_counter())
        queries = detector.backend(image)
        objects = (
            detector.object_detector.detect(pixels, detector.general_network) if detector.object_detector else None
        )
        timestamps.append(time.perf_counter())
        queries = map_queries_to_frame(queries, pixels, preprocessing)
        candidates = detector.postprocessor.decode_queries(queries, objects=objects)
        result = FrameResult(Frame(0, capture.name, 0, pixels), detector.apply_thresholds(candidates), candidates)
        timestamps.append(time.perf_counter())
        result.to_json_line()
        yield [end - start for start, end in pairwise([*timestamps, time.perf_counter()])]
        timestamps = [time.perf_counter()]
