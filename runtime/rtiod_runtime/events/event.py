"""An event, and the interface of its destinations."""

from collections.abc import Callable
from typing import Any, NamedTuple


class ObjectEvent(NamedTuple):
    record: dict[str, Any]  # docs/events.md lists its keys
    crop: bytes  # JPEG


EventSink = Callable[[ObjectEvent], None]
