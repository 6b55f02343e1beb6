"""The vehicle's position at a frame: from a recorded track, from gpsd, or from a photo's EXIF tags."""

import json
import math
import socket
import time
from bisect import bisect
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from statistics import median_low
from threading import Event, Thread
from typing import Any

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.sources import Source
from rtiod_runtime.sources.files import list_input_paths, read_file_metadata
from rtiod_runtime.sources.fix import Fix, format_timestamp, parse_timestamp
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.sources.track_files import TrackPoint, read_track_file
from rtiod_runtime.utils.addresses import parse_address
from rtiod_runtime.utils.progress import print_message

_MAX_FIX_AGE_SECONDS = 2.0  # a fix applies for this long before and after its time
_MAX_GAP_SECONDS = 10.0  # any gap up to this is interpolated
_MAX_SEGMENT_GAP_SECONDS = 120.0  # the limit for a slow logger's usual interval, and for a pause while stationary
_STATIONARY_METRES = 20.0
_METRES_PER_DEGREE = 111_320
_GPSD_PORT = 2947
_GPSD_HISTORY_LENGTH = 6000  # ten minutes at 10 Hz
_GPSD_TIMEOUT_SECONDS = 10


class Locator:
    """Gives a photo's EXIF position. Subclasses use a track or a receiver."""

    @property
    def has_fix(self) -> bool | None:
        """Whether the receiver has a current fix; None without a receiver."""
        return None

    def locate(self, frame: Frame) -> Fix | None:
        """Return the position at which `frame` was captured, or None if it is unknown."""
        return frame.fix


def open_locator(
    sources: Sequence[Source],
    gpx: Path | None,
    gpx_offset: float,
    gpsd: str | None,
    realtime: bool,
    stop: Event,
    time_scale: float | None = None,
) -> Locator:
    """Validate `serve`'s position options and return their locator. A gpsd client runs until `stop` is set."""
    if gpx and gpsd:
        raise RtiodError("--gpx and --gpsd both give a position; keep one")
    if gpx_offset and not gpx:
        raise RtiodError("--gpx-offset shifts a track; add --gpx FILE")
    if gpsd and not realtime and not all(source.live for source in sources):
        raise RtiodError("gpsd gives the vehicle's current position, not where a file was recorded; use --gpx")
    if gpsd:
        return GpsdClient(gpsd, stop)
    return GpxTrack(gpx, gpx_offset, sources, time_scale) if gpx else Locator()


class GpxTrack(Locator):
    """A GPX file or NMEA log. `offset` is added to the camera's clock to give the track's, in seconds.

    Videos without a recording time are taken to start at the track's first point.
    """

    def __init__(self, path: Path, offset: float, sources: Sequence[Source], time_scale: float | None = None) -> None:
        if not math.isfinite(offset):
            raise RtiodError(f"--gpx-offset {offset} is not a number of seconds; give one such as -7200")
        self._path, self._offset, self._points = path, offset, read_track_file(path)
        intervals = [after.seconds - before.seconds for before, after in pairwise(self._points)]
        self._logging_interval = median_low([interval for interval in intervals if interval] or [0])
        self._has_warned = False
        self._require_overlap(list_input_paths(sources), time_scale)

    def locate(self, frame: Frame) -> Fix | None:
        seconds = frame.capture_time
        if frame.recording_offset is not None:
            seconds = self._points[0].seconds + frame.recording_offset
        elif seconds is None and frame.position is None and not Path(frame.name).is_file():  # a camera
            seconds = frame.time
        if seconds is None:
            fix, cause = frame.fix, "its recording time is unknown"
        else:
            fix = interpolate_fix(self._points, seconds + self._offset, self._logging_interval) or frame.fix
            cause = f"{self._path} has no fix at {format_timestamp(seconds + self._offset)}"
        if not fix and not self._has_warned:
            self._has_warned = True
            print_message(f"An object in {frame.name} has no position, since {cause}. Others may lack one.")
        return fix

    def _require_overlap(self, paths: Sequence[Path], time_scale: float | None) -> None:
        """Refuse a track that lies wholly before or after the files, which indicates a wrong camera clock."""
        first, last = self._points[0].seconds, self._points[-1].seconds
        starts, total_duration = [], 0.0
        for path in paths:
            metadata = read_file_metadata(path)
            metadata = replace(metadata, time_scale=time_scale or metadata.time_scale)
            if metadata.start_time is None:
                return
            starts.append(metadata.start_time + self._offset)
            total_duration += metadata.duration * metadata.time_scale  # chapters may share one start time
            if min(starts) <= last and max(starts[0], starts[-1]) + total_duration >= first:
                return
        if starts:
            raise RtiodError(
                f"{self._path} runs from {format_timestamp(first)} to {format_timestamp(last)}, but {paths[0]} was "
                f"recorded at {format_timestamp(starts[0])}; correct the camera's clock with --gpx-offset "
                f"({first - starts[0] + self._offset:.0f} if both began together)"
            )


class GpsdClient(Locator):
    """Follows a gpsd in a thread, and reconnects. Fixes are stamped on arrival, so the system clock may be wrong."""

    def __init__(self, address: str, stop: Event) -> None:
        url = parse_address(address if "://" in address else f"gpsd://{address}")
        self._address, self._stop = (url.host or "localhost", url.port or _GPSD_PORT), stop
        self._points: deque[TrackPoint] = deque(maxlen=_GPSD_HISTORY_LENGTH)
        self._state = ""
        Thread(target=self._run, daemon=True).start()

    @property
    def has_fix(self) -> bool:
        return self._state == "has a fix" and time.monotonic() - self._points[-1].seconds <= _MAX_GAP_SECONDS

    def locate(self, frame: Frame) -> Fix | None:
        return interpolate_fix(list(self._points.copy()), frame.captured)

    def _run(self) -> None:
        while not self._stop.is_set():
            try:
                self._read_reports()
            except OSError as error:
                self._set_state(f"gives no fixes ({error.strerror or error}); retrying until it does")
            self._stop.wait(1)

    def _read_reports(self) -> None:
        with socket.create_connection(self._address, _GPSD_TIMEOUT_SECONDS) as link, link.makefile("rb") as lines:
            link.sendall(b'?WATCH={"enable":true,"json":true};\n')
            while not self._stop.is_set() and (line := lines.readline(1 << 16)):
                with suppress(ValueError, LookupError, TypeError):
                    if (report := json.loads(line))["class"] == "TPV":
                        self._handle_report(report)

    def _handle_report(self, report: dict[str, Any]) -> None:
        if report["mode"] >= 2:
            gps_time = parse_timestamp(str(report["time"])) if "time" in report else None
            if (fix := Fix(float(report["lat"]), float(report["lon"]), gps_time)).is_valid:
                self._points.append(TrackPoint(time.monotonic(), fix))
                self._set_state("has a fix")
                return
        self._set_state("has no fix, so events have no position")

    def _set_state(self, state: str) -> None:
        if self._state != state:
            self._state = state
            print_message(f"gpsd at {self._address[0]}:{self._address[1]} {state}.")


def interpolate_fix(points: Sequence[TrackPoint], seconds: float, logging_interval: float = 1.0) -> Fix | None:
    """Return the position at `seconds`, or None outside the sorted `points` and in a gap between them."""
    index = bisect(points, seconds, key=lambda point: point.seconds)
    neighbours = points[max(0, index - 1) : index + 1]
    if len(neighbours) == 2:
        before, after = neighbours
        gap, (latitude, longitude, gps_time) = after.seconds - before.seconds, before.fix
        north, east = after.fix.latitude - latitude, (after.fix.longitude - longitude + 180) % 360 - 180
        metres = _METRES_PER_DEGREE * math.hypot(north, east * math.cos(math.radians(latitude)))
        is_expected_gap = gap <= 2.5 * logging_interval or metres <= _STATIONARY_METRES
        is_in_segment = before.segment == after.segment and gap <= _MAX_SEGMENT_GAP_SECONDS
        if gap <= _MAX_GAP_SECONDS or (is_in_segment and is_expected_gap):
            fraction = (seconds - before.seconds) / gap
            gps_time = None if gps_time is None else gps_time + seconds - before.seconds
            return Fix(latitude + fraction * north, (longitude + fraction * east + 180) % 360 - 180, gps_time)
    return next((point.fix for point in neighbours if abs(point.seconds - seconds) <= _MAX_FIX_AGE_SECONDS), None)
