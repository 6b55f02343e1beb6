"""Reads each source in its own thread, and yields their frames in round-robin order."""

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from threading import Condition, Event, Thread

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.sources import Capture, Source
from rtiod_runtime.sources.condition import ConditionDetector
from rtiod_runtime.sources.files import raise_for_bad_files
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.sources.timeline import FrameTiming, Timeline

_POLL_SECONDS = 0.1
_MAX_TIME_SCALE = 1e5
_CLOSE_TIMEOUT_SECONDS = 5.0  # a reader may be blocked on a silent server


def repeat_captures(source: Source, stop: Event, on_restart: Callable[[], None] = lambda: None) -> Iterator[Capture]:
    """Yield the source's captures in a loop, until `stop` is set or a pass gives none."""
    while not stop.is_set():
        capture = None
        for capture in source.read_captures(stop):
            yield capture
        if capture is None:
            return
        on_restart()


class FrameFeed:
    """Buffers one frame per source. A file blocks until it is taken; a camera replaces it, which bounds latency.

    loop: restart files when they end.
    realtime: pace files at their playback rate, and drop frames as a camera does.
    stride: yield every Nth frame of each source.
    time_scale: capture seconds per playback second of every video; None uses each file's tags.
    """

    def __init__(
        self,
        sources: Sequence[Source],
        stop: Event,
        loop: bool = False,
        realtime: bool = False,
        stride: int = 1,
        time_scale: float | None = None,
    ) -> None:
        if stride < 1:
            raise RtiodError(f"--stride {stride} is not a frame count; give 1 or more")
        if time_scale is not None and not 0 < time_scale <= _MAX_TIME_SCALE:
            raise RtiodError(f"--time-scale {time_scale} is out of range; give real seconds per second of video")
        self.ended_sources: set[int] = set()  # the indices of those that have no more frames
        self._sources, self._stop, self._loop, self._realtime = sources, stop, loop, realtime
        self._stride, self._time_scale = stride, time_scale
        self._changed = Condition()
        self._buffered: dict[int, Frame] = {}  # by source index, oldest first
        self._skipped_counts = [0] * len(sources)
        self._fatal_error: Exception | None = None
        self._deferred_errors: list[RtiodError] = []
        self._readers = [Thread(target=self._run_reader, args=pair, daemon=True) for pair in enumerate(sources)]

    @property
    def skipped_count(self) -> int:
        """The number of frames that a newer one replaced."""
        return sum(self._skipped_counts)

    def __iter__(self) -> Iterator[Frame]:
        """Raises RtiodError after the last frame if a file could not be read."""
        for reader in self._readers:
            reader.start()
        while not self._stop.is_set():
            with self._changed:
                if self._fatal_error:
                    raise self._fatal_error
                if not self._buffered:
                    if len(self.ended_sources) == len(self._readers):
                        break
                    self._changed.wait(_POLL_SECONDS)
                    continue
                frame = self._buffered.pop(next(iter(self._buffered)))
                self._changed.notify_all()
            yield frame
        raise_for_bad_files(self._sources, self._deferred_errors)

    def close(self) -> None:
        self._stop.set()
        deadline = time.monotonic() + _CLOSE_TIMEOUT_SECONDS
        for reader in filter(Thread.is_alive, self._readers):
            reader.join(max(0, deadline - time.monotonic()))

    def _run_reader(self, source_index: int, source: Source) -> None:
        try:
            for frame in self._read_frames(source_index, source):
                self._buffer_frame(frame, drops_frames=self._realtime or source.live)
        except Exception as error:  # raised again in the consumer's thread
            # A truncated file must not cost the frames of the other sources, or its own last frame.
            if isinstance(error, RtiodError) and not source.live:
                self._deferred_errors.append(error)
            else:
                self._fatal_error = error
        finally:
            with self._changed:
                self.ended_sources.add(source_index)
                self._changed.notify_all()

    def _read_frames(self, source_index: int, source: Source) -> Iterator[Frame]:
        timeline, conditions, start_time = Timeline(self._time_scale), ConditionDetector(), 0.0
        stop = self._stop
        captures = repeat_captures(source, stop, timeline.restart) if self._loop else source.read_captures(stop)
        previous: FrameTiming | None = None
        for index, capture in enumerate(captures):
            timing, start_time = timeline.advance(capture, source.fps), start_time or time.monotonic()
            if index % self._stride:
                continue
            is_paced = self._realtime and not source.live
            if stop.wait(start_time + timing.playback - time.monotonic() if is_paced else 0):
                return
            interval = timing.elapsed - previous.elapsed if previous and previous.segment == timing.segment else 0.0
            previous = timing
            is_photo = capture.metadata is not None and capture.position is None
            yield Frame(
                source_index,
                capture.name,
                index,
                capture.pixels,
                capture.position,
                **timing._asdict(),
                fix=capture.metadata.fix if capture.metadata else None,
                clip_index=capture.clip_index,
                interval=interval,
                stride=self._stride,
                condition=conditions.update(capture.pixels, timing.playback, is_photo),
            )

    def _buffer_frame(self, frame: Frame, drops_frames: bool) -> None:
        with self._changed:
            while not drops_frames and frame.source in self._buffered and not self._stop.is_set():
                self._changed.wait(_POLL_SECONDS)
            if drops_frames:
                self._skipped_counts[frame.source] += frame.source in self._buffered
                frame = replace(frame, skipped_count=self._skipped_counts[frame.source])
            self._buffered[frame.source] = frame
            self._changed.notify_all()
