"""Overlaps decoding, inference and output. Results are yielded in the order of their frames."""

import atexit
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace
from itertools import count
from queue import SimpleQueue
from threading import Event, Lock, Semaphore, Thread

from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.sources import Source
from rtiod_runtime.sources.feed import FrameFeed
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.tracking.tracker import Tracker

DetectorGetter = Callable[[], VersionDetector]  # called for each frame, so that a new version applies to the next one


def stream_results(sources: Sequence[Source], get_detector: DetectorGetter, realtime: bool) -> Iterator[FrameResult]:
    """Yield tracked results to a caller's loop. A live source is not read ahead, so each frame is its newest."""
    feed, max_pending = FrameFeed(sources, Event(), realtime=realtime), 1 if realtime or sources[0].live else None
    with closing(detect_frames(feed, get_detector, 1, max_pending)) as results:
        yield from track_results(results)


def detect_frames(
    feed: FrameFeed, get_detector: DetectorGetter, worker_count: int, max_pending: int | None = None
) -> Generator[FrameResult, None, None]:
    """Detect in `worker_count` threads, with at most `max_pending` frames unconsumed. Closing it closes the feed."""
    frames, feed_lock = iter(feed), Lock()
    pending: SimpleQueue[Future[FrameResult]] = SimpleQueue()
    free_slots, is_done = Semaphore(max_pending or 2 * worker_count + 1), Event()

    def run_worker() -> None:
        # A worker takes a frame only when it can start on it, so a camera's frame is its newest.
        while free_slots.acquire() and not is_done.is_set():
            future: Future[FrameResult] = Future()
            try:
                with feed_lock:
                    pending.put(future)
                    frame = next(frames)
                future.set_result(detect_frame(frame, get_detector()))
            except Exception as error:  # including StopIteration; raised again in the consumer's thread
                future.set_exception(error)
                return

    def stop_workers() -> None:
        if not is_done.is_set():
            is_done.set()
            feed.close()
            free_slots.release(worker_count)
            for worker in filter(Thread.is_alive, workers):
                worker.join()

    # A program may abandon this generator. Daemon threads let it exit, but abort it if they are still in native code.
    atexit.register(stop_workers)
    workers = [Thread(target=run_worker, daemon=True) for _ in range(worker_count)]
    try:
        workers[0].start()
        for index in count():
            try:
                result = pending.get().result()
            except StopIteration:
                return
            if index == 0:  # concurrent first calls can deadlock in a backend's one-time initialisation
                for worker in workers[1:]:
                    worker.start()
            yield result
            free_slots.release()
    finally:
        stop_workers()
        atexit.unregister(stop_workers)


def track_results(results: Iterable[FrameResult]) -> Iterator[FrameResult]:
    """Add track ids, which are unique across sources."""
    ids = count(1)
    trackers: dict[int, Tracker] = defaultdict(lambda: Tracker(ids))
    for result in results:
        frame, tracker = result.frame, trackers[result.frame.source]
        tracked = tracker.update(result.detections, result.candidates, frame.pixels, frame.elapsed, frame.segment)
        yield replace(result, detections=tracked.detections, ended_tracks=tracked.ended)


def detect_frame(frame: Frame, detector: VersionDetector, threshold: float | None = None) -> FrameResult:
    queries = detector.compute_queries(frame.pixels)
    candidates = detector.detect_candidates(frame.pixels, queries)
    return FrameResult(frame, detector.apply_thresholds(candidates, threshold), candidates, queries)
