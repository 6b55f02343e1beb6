"""The name under which this vehicle reports events, health and fleet status."""

import os
import socket

from rtiod_runtime.errors import RtiodError

MAX_VEHICLE_ID_LENGTH = 64


def resolve_vehicle_id(value: str | None = None) -> str:
    """Return `value`, else $RTIOD_VEHICLE_ID, else the host name. The result is valid as one MQTT topic level."""
    if value is None:
        value = os.environ.get("RTIOD_VEHICLE_ID") or socket.gethostname()
    if not value.strip() or len(value) > MAX_VEHICLE_ID_LENGTH or not value.isprintable() or set(value) & set("/+#"):
        remedy = f"give --vehicle-id 1 to {MAX_VEHICLE_ID_LENGTH} printable characters, without / + #"
        raise RtiodError(f"the vehicle id {value[:80]!r} is invalid; {remedy}")
    return value
