"""Reads recorded GPS tracks: GPX files and NMEA logs."""

import io
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from operator import xor
from pathlib import Path
from typing import NamedTuple
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException
from defusedxml.ElementTree import ParseError, iterparse

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.sources.fix import Fix, format_timestamp, parse_timestamp
from rtiod_runtime.utils.progress import print_message

_MAX_FILE_BYTES = 256 << 20
_RMC_SENTENCE = re.compile(r"\$([A-Z]{2}RMC,[^*$\r\n]*)(?:\*([0-9A-Fa-f]{2}))?")
_RMC_FIELDS = re.compile(
    r"\w+,(\d\d)(\d\d)(\d\d(?:\.\d+)?),A,"  # UTC time; status A is a valid fix
    r"(\d+)(\d\d\.\d*),([NS]),(\d+)(\d\d\.\d*),([EW]),"  # degrees and minutes
    r"[^,]*,[^,]*,(\d\d)(\d\d)(\d\d)(?:,[^,]*,[^,]*,(\w))?"  # speed, course, date, variation, mode
)


class TrackPoint(NamedTuple):
    seconds: float  # on the clock by which it is looked up
    fix: Fix
    segment: int = 0  # increases at each recorded loss of reception


def read_track_file(path: Path) -> list[TrackPoint]:
    """Return the valid points in order of time, which is in Unix seconds. The format is detected from the content."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except FileNotFoundError:
        raise RtiodError(f"{path} does not exist; check the path") from None
    except OSError as error:
        raise RtiodError(f"{path} cannot be read ({error.strerror}); give a GPX file or an NMEA log") from None
    if len(content) > _MAX_FILE_BYTES:
        raise RtiodError(f"{path} is over {_MAX_FILE_BYTES >> 20} MB; export only the drive's part of the track")
    # Only numbers and times are read, so a name in a legacy encoding does no harm.
    text = content.decode(json.detect_encoding(content), errors="replace").strip()
    points = list(_parse_gpx(text, path) if text.startswith("<") else _parse_nmea(text))
    if not points:
        raise RtiodError(f"{path} has no valid fix with a time; export a recorded track as GPX, or as NMEA with RMC")
    return sorted(points, key=lambda point: point.seconds)


def _parse_gpx(text: str, path: Path) -> Iterator[TrackPoint]:
    """Parse incrementally, so that a file that a power cut left unclosed gives its complete points."""
    segment, last_point = 0, None
    try:
        for _, element in iterparse(io.StringIO(text)):
            tag = element.tag.rpartition("}")[2]
            if tag == "trkseg":
                segment += 1
            elif tag == "trkpt":
                if point := _parse_gpx_point(element, segment, path):
                    yield (last_point := point)
                else:
                    segment += 1
                element.clear()
    except (ParseError, DefusedXmlException) as error:
        if last_point is None:
            raise RtiodError(f"{path} is not a GPX file ({str(error)[:80]}); export the track again as GPX") from None
        end = format_timestamp(last_point.seconds)
        print_message(f"{path} is truncated or malformed ({error}); using its points up to {end}.")


def _parse_gpx_point(element: Element, segment: int, path: Path) -> TrackPoint | None:
    """Return None for a point that has no time or no fix."""
    time_text = (element.findtext("{*}time") or "").strip()
    if not time_text or (element.findtext("{*}fix") or "").strip().lower() == "none":
        return None
    coordinates = element.get("lat", ""), element.get("lon", "")
    try:
        latitude, longitude = map(float, coordinates)
    except ValueError:
        problem = f"{path} has a point with lat={coordinates[0][:20]!r} and lon={coordinates[1][:20]!r}"
        raise RtiodError(f"{problem}; export it in decimal degrees, as in 50.1109") from None
    with suppress(ValueError):
        fix = Fix(latitude, longitude, seconds := parse_timestamp(time_text))
        return TrackPoint(seconds, fix, segment) if fix.is_valid else None
    return None


def _parse_nmea(text: str) -> Iterator[TrackPoint]:
    """Read the RMC sentences, which alone carry a date. Loggers put other text around them, which is ignored."""
    segment = 0
    for body, checksum in _RMC_SENTENCE.findall(text):
        if checksum and reduce(xor, body.encode()) != int(checksum, 16):
            continue
        fix = _parse_rmc_sentence(body)
        if fix and fix.gps_time and fix.is_valid:
            yield TrackPoint(fix.gps_time, fix, segment)
        else:
            segment += 1


def _parse_rmc_sentence(body: str) -> Fix | None:
    if not (match := _RMC_FIELDS.match(body)):
        return None
    hour, minute, second, *coordinates, day, month, year, mode = match.groups()
    latitude, longitude = (
        (int(degrees) + float(minutes) / 60) * (-1 if hemisphere in "SW" else 1)
        for degrees, minutes, hemisphere in (coordinates[:3], coordinates[3:])
    )
    with suppress(ValueError):
        seconds = parse_timestamp(f"20{year}-{month}-{day}T{hour}:{minute}:{second}")
        return None if mode == "N" else Fix(latitude, longitude, seconds)
    return None
