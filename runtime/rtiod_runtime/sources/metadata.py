"""When and where a photo or video was recorded, according to its tags and its file name."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import ExifTags, Image

from rtiod_runtime.sources.fix import Fix, parse_timestamp

_FILE_NAME_TIME = re.compile(r"(20\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)\D?(\d\d)")
# As in rear/0001.mp4, drive_cam2.mp4 and 20260601_120000_R.mp4.
_CAMERA_LABEL = re.compile(
    r"(?<![a-z])(?:front|rear|back|left|right|cabin|interior|(?:cam|camera|channel)[-_ ]?\d(?!\d))(?![a-z])"
    r"|(?<=\d{3})_?[nepm]?([fri])$"
)
_GOPRO_NAME = re.compile(r"G(?:OPR|[HXLP]\d\d)(\d{4})", re.IGNORECASE)
_REAL_TIME_RATIOS = (0.7, 1.4)  # a phone's variable frame rate stays this close to its nominal capture rate
_MALFORMED_TAG_ERRORS = (LookupError, ValueError, TypeError, ArithmeticError)


@dataclass(frozen=True)
class RecordingMetadata:
    """The tags of one file."""

    timestamp: float | None = None  # Unix seconds by the camera's clock
    is_stamped_at_end: bool = False  # `timestamp` is the end of the recording, as on Android
    duration: float = 0.0  # playback seconds
    time_scale: float = 1.0  # capture seconds per playback second
    fix: Fix | None = None  # a photo's own position
    follows_unreadable_file: bool = False  # whose duration is unknown

    @property
    def start_time(self) -> float | None:
        """The capture time of the first frame, in Unix seconds."""
        if self.timestamp is None:
            return None
        return self.timestamp - self.is_stamped_at_end * self.duration * self.time_scale


def parse_video_metadata(tags: Mapping[str, str], duration: float | None, fps: float) -> RecordingMetadata:
    """Interpret a container's `tags`. A missing or malformed tag leaves its field at the default."""
    tags = {key.lower(): value.split(";")[0] for key, value in tags.items()}  # FFmpeg joins repeated tags with ";"
    timestamp, time_scale = None, 1.0
    # Apple's tag takes precedence: it survives trimming and sharing, which reset `creation_time`.
    for key in ("creation_time", "com.apple.quicktime.creationdate"):
        with suppress(*_MALFORMED_TAG_ERRORS):
            timestamp = parse_timestamp(tags[key])
    with suppress(*_MALFORMED_TAG_ERRORS):
        ratio = fps / float(tags["com.android.capture.fps"])
        if 0 < ratio < _REAL_TIME_RATIOS[0] or _REAL_TIME_RATIOS[1] < ratio < 1e5:
            time_scale = ratio
    return RecordingMetadata(timestamp, "com.android.version" in tags, duration or 0.0, time_scale)


def read_photo_metadata(path: Path) -> RecordingMetadata:
    """Read the EXIF time and position. A missing or malformed tag leaves its field at the default."""
    timestamp, fix = None, None
    with (
        suppress(OSError, SyntaxError, Image.DecompressionBombError, *_MALFORMED_TAG_ERRORS),
        Image.open(path) as image,
    ):
        exif = Image.Image.getexif(image)  # PNG's override would decode every pixel
        with suppress(*_MALFORMED_TAG_ERRORS):
            timestamp = _parse_exif_time(exif.get_ifd(ExifTags.IFD.Exif))
        fix = _parse_exif_fix(exif.get_ifd(ExifTags.IFD.GPSInfo), timestamp)
    return RecordingMetadata(timestamp, fix=fix)


def parse_file_name_time(path: Path) -> float | None:
    """Return the time in a name such as 2026_0601_120000.ts, in seconds. Its zone is unknown, so use differences."""
    if match := _FILE_NAME_TIME.search(path.stem):
        with suppress(ValueError):
            return parse_timestamp("{}-{}-{}T{}:{}:{}".format(*match.groups()))
    return None


def get_camera_label(path: Path) -> str:
    """Return the part of a file's name or directory that identifies one camera of several, or ""."""
    return " ".join(match[1] or match[0] for match in _CAMERA_LABEL.finditer(f"{path.parent.name}/{path.stem}".lower()))


def get_chapter_key(path: Path) -> str:
    """Return a key that is equal for the chapters of one recording, whose names differ only in their numbers."""
    gopro_name = _GOPRO_NAME.fullmatch(path.stem)
    return str(path.parent / (gopro_name[1] if gopro_name else re.sub(r"\d+", "", path.stem)))


def _parse_exif_time(tags: Mapping[int, Any]) -> float:
    date, time = str(tags[ExifTags.Base.DateTimeOriginal]).strip("\0 ").split()
    fraction = re.match(r"\s*(\d*)", str(tags.get(ExifTags.Base.SubsecTimeOriginal, "")))
    zone = re.match(r"[+-]\d\d:\d\d", str(tags.get(ExifTags.Base.OffsetTimeOriginal, "")))
    seconds = parse_timestamp(f"{date.replace(':', '-')}T{time}{zone[0] if zone else ''}")
    return seconds + float(f"0.{fraction[1] if fraction else 0}")


def _parse_exif_fix(tags: Mapping[int, Any], timestamp: float | None) -> Fix | None:
    gps = ExifTags.GPS
    latitude = _sum_sexagesimal(tags[gps.GPSLatitude]) * {"N": 1, "S": -1}[tags[gps.GPSLatitudeRef][0].upper()]
    longitude = _sum_sexagesimal(tags[gps.GPSLongitude]) * {"E": 1, "W": -1}[tags[gps.GPSLongitudeRef][0].upper()]
    with suppress(*_MALFORMED_TAG_ERRORS):  # the receiver's time is UTC, unlike the camera's
        midnight = parse_timestamp(str(tags[gps.GPSDateStamp]).strip("\0 ").replace(":", "-") + "T00:00:00")
        if 0 <= (hours := _sum_sexagesimal(tags[gps.GPSTimeStamp])) <= 24:
            timestamp = midnight + 3600 * hours
    fix = Fix(latitude, longitude, timestamp)
    return fix if fix.is_valid and tags.get(gps.GPSStatus) != "V" else None


def _sum_sexagesimal(parts: tuple[float, ...]) -> float:
    return sum(float(part) / 60**index for index, part in enumerate(parts))
