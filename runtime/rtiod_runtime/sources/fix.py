"""GPS fixes and their timestamps."""

from datetime import datetime, timezone
from typing import Any, NamedTuple

from pydantic import TypeAdapter

_DATETIME = TypeAdapter(datetime)  # before Python 3.11, `fromisoformat` reads only part of ISO 8601
_MAX_TIMESTAMP = 2**33  # in the year 2242


class Fix(NamedTuple):
    """A position in WGS 84 degrees."""

    latitude: float
    longitude: float
    gps_time: float | None = None  # Unix seconds

    @property
    def is_valid(self) -> bool:
        """False outside the coordinate ranges, for NaN, and at (0, 0), which receivers report without a fix."""
        return abs(self.latitude) <= 90 and abs(self.longitude) <= 180 and (self.latitude, self.longitude) != (0, 0)

    def to_record(self) -> dict[str, Any]:
        timestamp = {} if self.gps_time is None else {"gps_time": format_timestamp(self.gps_time)}
        return {"latitude": round(self.latitude, 7), "longitude": round(self.longitude, 7), **timestamp}


def parse_timestamp(text: str) -> float:
    """Convert ISO 8601 to Unix seconds; a time without a zone is UTC.

    Raises ValueError for malformed text, and for the start of an epoch, which an unset clock writes.
    """
    moment = _DATETIME.validate_python(text.strip())
    seconds = (moment if moment.tzinfo else moment.replace(tzinfo=timezone.utc)).timestamp()
    if not 0 < seconds < _MAX_TIMESTAMP:
        raise ValueError(f"{text} is outside the supported range of dates")
    return seconds


def format_timestamp(seconds: float) -> str:
    """Convert Unix seconds to ISO 8601 in UTC, rounded to the millisecond."""
    moment = datetime.fromtimestamp(seconds + 0.0005, timezone.utc)
    return moment.isoformat(timespec="milliseconds").replace("+00:00", "Z")
