"""A local copy of the signed, retained messages on the fleet's broker.

Topics under the prefix: `changes/<first digit of id>/<id>`, `vehicles/<vehicle id>`, and `barriers/<nonce>`, on which
a client sends itself a message to learn that the retained messages of its earlier subscriptions have all arrived.
"""

import secrets
import time
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue

from cachetools import FIFOCache
from pydantic import ValidationError

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.fleet.signing import KEY_VARIABLE, SIGNATURE_BYTES, read_fleet_key, sign_message, verify_message
from rtiod_runtime.fleet.status import FleetStatus, VehicleReport, compute_vehicle_statuses
from rtiod_runtime.model_store.change import MAX_CHANGE_BYTES, compute_change_id, decode_change
from rtiod_runtime.utils.mqtt import MqttConnection

# Mosquitto silently drops what exceeds 1,000 queued messages for a client. So retained changes are fetched in pages
# of topic buckets, and are fetched again after a long burst of live or queued ones.
_BUCKETS = "0123456789abcdef"
_PAGE_MESSAGE_COUNT = 256
_BURST_MESSAGE_COUNT = 800
_BURST_GAP_SECONDS = 1.0
_BARRIER_TIMEOUT_SECONDS = 60.0  # since the last message; one large change on a slow link takes this long
_BATCH_GAP_SECONDS, _MAX_BATCH_SECONDS = 0.02, 0.5
_MAX_INVALID_COUNT = 20
_SESSION_SECONDS = 3600


class BrokerMirror:
    """Connected inside a `with` block. Only `get_status` is thread-safe: state changes inside `process_messages`."""

    def __init__(self, address: str, *, watch_vehicles: bool) -> None:
        """`watch_vehicles` also mirrors the vehicles' reports, which `get_status` needs."""
        self.changes: dict[str, bytes] = {}  # encoded, by id
        self.invalid: FIFOCache[str, str] = FIFOCache(_MAX_INVALID_COUNT)  # reason by last topic level
        self.last_activity_time = time.monotonic()
        self._key, self._watch_vehicles = read_fleet_key(), watch_vehicles
        self._reports: dict[str, VehicleReport] = {}
        self._has_unsigned_reports = False
        self._embedding_ids: dict[str, str | None] = {}
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._barrier_topic = f"barriers/{secrets.token_hex(8)}"
        self._barrier: bytes | None = b""  # the awaited payload; None once every page has arrived
        self._barrier_error: str | None = None
        self._next_bucket = self._burst_count = 0
        self._is_resuming = False
        self._newest_id = self._probe_id = ""  # the last change to arrive, and its value when the session was resumed
        self._connection = MqttConnection(
            address,
            "--fleet",
            subscriptions=[self._barrier_topic],
            session_seconds=_SESSION_SECONDS,
            on_connect=lambda: self._events.put(self._resume if self._connection.is_resumed else self._start_fetch),
            on_message=lambda topic, payload: self._events.put(partial(self._handle_message, topic, payload)),
        )
        self.name = self._connection.name

    def __enter__(self) -> "BrokerMirror":
        self._connection.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._connection.close()

    @property
    def is_synchronized(self) -> bool:
        """Whether `changes` holds everything that the broker has."""
        return self._connection.is_connected and self._barrier is None and self._burst_count < _BURST_MESSAGE_COUNT

    @property
    def error(self) -> str | None:
        cause = self._connection.error or self._barrier_error
        return cause and f"{self.name} {cause}"

    def get_status(self) -> FleetStatus:
        embedding_ids = self._embedding_ids.copy()
        vehicles = compute_vehicle_statuses(self._reports.copy().values(), embedding_ids)
        error = self.error
        if self._has_unsigned_reports and not vehicles:
            error = error or f"No vehicle's report on {self.name} is signed with this {KEY_VARIABLE}."
        connected = self._connection.is_connected
        return FleetStatus(connected=connected, error=error, change_count=len(self.changes), vehicles=vehicles)

    def process_messages(self, timeout_seconds: float) -> None:
        """Wait up to `timeout_seconds` for an event, then handle it and those that follow closely."""
        with suppress(Empty):
            self._events.get(timeout=timeout_seconds)()
            deadline = time.monotonic() + _MAX_BATCH_SECONDS
            while time.monotonic() < deadline:
                self._events.get(timeout=_BATCH_GAP_SECONDS)()
        idle_seconds = time.monotonic() - self.last_activity_time
        if self._barrier is not None:
            if idle_seconds > _BARRIER_TIMEOUT_SECONDS:
                self._start_fetch()
        elif idle_seconds > _BURST_GAP_SECONDS:
            if self._burst_count >= _BURST_MESSAGE_COUNT:
                self._start_fetch()
            self._burst_count = 0

    def publish_change(self, change_id: str, content: bytes) -> Future[None]:
        """The change enters `changes` when the broker delivers it back."""
        return self._publish_signed(_get_change_topic(change_id), content)

    def publish_report(self, report: VehicleReport) -> Future[None]:
        return self._publish_signed(f"vehicles/{report.vehicle_id}", report.model_dump_json().encode())

    def _publish_signed(self, topic: str, content: bytes) -> Future[None]:
        payload = sign_message(self._key, f"{self._connection.prefix}/{topic}", content)
        return self._connection.publish(topic, payload, retain=True)

    def _resume(self) -> None:
        """Receive only the messages that the broker queued during a lost connection."""
        self._is_resuming, self._probe_id = True, self._newest_id
        if self._barrier is not None:  # the mirror is incomplete, so fetch once the queue has drained
            self._burst_count = _BURST_MESSAGE_COUNT
        elif self._probe_id:  # a broker that restarted from an older snapshot lacks the newest change
            self.changes.pop(self._probe_id, None)
            self._connection.subscribe([_get_change_topic(self._probe_id)])
        self._send_barrier()

    def _start_fetch(self) -> None:
        """Forget the mirrored changes, since the broker may have lost them, and request the first page."""
        self.changes, self._embedding_ids, self._is_resuming = {}, {}, False
        self._newest_id = self._probe_id = ""
        self._next_bucket = self._burst_count = 0
        if self._watch_vehicles:
            self._connection.subscribe(["vehicles/+"])
        self._fetch_page(1)

    def _fetch_page(self, bucket_count: int) -> None:
        buckets = _BUCKETS[self._next_bucket : self._next_bucket + bucket_count]
        self._next_bucket += len(buckets)
        self._connection.subscribe([f"changes/{bucket}/+" for bucket in buckets])
        self._send_barrier()

    def _send_barrier(self) -> None:
        self._barrier, self.last_activity_time = secrets.token_bytes(8), time.monotonic()
        self._connection.publish(self._barrier_topic, self._barrier).add_done_callback(self._set_barrier_error)

    def _set_barrier_error(self, future: Future[None]) -> None:
        remedy = f"allow this account to read and write {self._connection.prefix}/#"
        is_denied = isinstance(future.exception(), RtiodError)
        self._barrier_error = f"denies writing; {remedy}" if is_denied else None

    def _handle_message(self, topic: str, payload: bytes) -> None:
        is_report = topic.startswith("vehicles/")
        self._burst_count += self._is_resuming or (self._barrier is None and not is_report)
        if is_report:
            self._handle_report(topic, payload)
            return
        self.last_activity_time = time.monotonic()
        if topic != self._barrier_topic:
            self._handle_change(topic, payload)
        elif payload == self._barrier:
            self._handle_barrier()

    def _handle_barrier(self) -> None:
        is_stale = self._probe_id and self._probe_id not in self.changes
        if self._is_resuming and (is_stale or self._burst_count >= _BURST_MESSAGE_COUNT):
            self._start_fetch()
        elif self._next_bucket < len(_BUCKETS):
            self._fetch_page(max(1, _PAGE_MESSAGE_COUNT * self._next_bucket // max(1, len(self.changes))))
        else:
            self._barrier, self._is_resuming = None, False

    def _handle_change(self, topic: str, payload: bytes) -> None:
        change_id = topic.rpartition("/")[2][:64]
        content = self._verify(topic, payload)
        if content is not None and topic == _get_change_topic(compute_change_id(content)):
            if change_id not in self.changes and change_id != self._probe_id:
                self._newest_id = change_id
            self.changes[change_id] = content
            self.invalid.pop(change_id, None)
            if self._watch_vehicles and change_id not in self._embedding_ids:
                self._embedding_ids[change_id] = _read_embedding_id(content)
            return
        if change_id and topic == _get_change_topic(change_id):  # deleted or overwritten, so it must be refilled
            self.changes.pop(change_id, None)
            self._embedding_ids.pop(change_id, None)
        if len(payload) > MAX_CHANGE_BYTES + SIGNATURE_BYTES:
            self.invalid[change_id] = f"it is oversized (over {MAX_CHANGE_BYTES >> 20} MB)"
        elif payload:
            self.invalid[change_id] = f"it has no valid signature under this vehicle's {KEY_VARIABLE}"

    def _handle_report(self, topic: str, payload: bytes) -> None:
        vehicle_id = topic.removeprefix("vehicles/")
        if not payload:
            self._reports.pop(vehicle_id, None)
        elif content := self._verify(topic, payload):
            with suppress(ValidationError):
                report = VehicleReport.model_validate_json(content)
                if report.last_seen >= self._reports.get(vehicle_id, report).last_seen:  # else it is a replay
                    self._reports[vehicle_id] = report
        else:
            self._has_unsigned_reports = True

    def _verify(self, topic: str, payload: bytes) -> bytes | None:
        return verify_message(self._key, f"{self._connection.prefix}/{topic}", payload)


def _get_change_topic(change_id: str) -> str:
    return f"changes/{change_id[0]}/{change_id}"


def _read_embedding_id(content: bytes) -> str | None:
    try:
        return decode_change(content, "the change").header.embedding_id
    except RtiodError:
        return None
