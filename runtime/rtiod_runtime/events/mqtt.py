"""`--mqtt`: publishes events and health. Events go through an on-disk backlog, so the stream never waits."""

import base64
import json
import time
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from threading import Event, Thread
from typing import Any

from filelock import FileLock, Timeout
from platformdirs import user_data_path
from prometheus_client import CollectorRegistry, Gauge

from rtiod_runtime.errors import BusyError, RtiodError
from rtiod_runtime.events.backlog import Backlog
from rtiod_runtime.events.event import ObjectEvent
from rtiod_runtime.utils.files import compute_digest
from rtiod_runtime.utils.mqtt import MessageRejectedError, MessageTooLargeError, MqttConnection
from rtiod_runtime.utils.progress import print_message

MAX_BACKLOG_BYTES = 256_000_000
HEALTH_SECONDS = 5.0
RETRY_SECONDS = 1.0
FLUSH_TIMEOUT_SECONDS = 5.0  # without an acknowledgement
_BATCH_SIZE = 10
_MAX_DISCONNECTS = 3  # on one message; some brokers enforce their size limit by disconnecting


class MqttPublisher:
    """An event sink. `address` is mqtt[s]://user:password@host:port/prefix, or env:NAME."""

    def __init__(self, address: str, vehicle_id: str) -> None:
        self.dropped_count = 0
        self._offline = json.dumps({"status": "offline", "vehicle_id": vehicle_id}).encode()
        self._wake_sender, self._wake_reporter, self._closed = Event(), Event(), Event()
        self._connection = MqttConnection(
            address, "--mqtt", will=("health", self._offline), on_connect=self._wake_threads
        )
        path = user_data_path("rtiod") / "mqtt" / compute_digest(self._connection.name.encode())
        self.backlog = Backlog(path.with_suffix(".sqlite"), MAX_BACKLOG_BYTES)
        self._sender_lock = FileLock(path.with_suffix(".lock"), timeout=0)  # processes with one URL share a backlog
        self._rejections: dict[str, str] = {}  # the current error of each topic
        self._disconnect_count = 0
        self._threads: list[Thread] = []

    def connect(self, registry: CollectorRegistry, get_health: Callable[[], dict[str, Any]]) -> None:
        """Start the background threads. Health is published even if no source gives a frame."""
        Gauge("rtiod_mqtt_backlog", "Events in the backlog", registry=registry).set_function(lambda: len(self.backlog))
        Gauge("rtiod_mqtt_dropped", "Events dropped", registry=registry).set_function(lambda: self.dropped_count)
        self._threads = [
            Thread(target=self._run_sender, daemon=True),
            Thread(target=self._run_reporter, args=(get_health,), daemon=True),
        ]
        self._connection.start()
        for thread in self._threads:
            thread.start()

    def write(self, event: ObjectEvent) -> None:
        payload = json.dumps({**event.record, "crop_base64": base64.b64encode(event.crop).decode()}).encode()
        if not self.backlog.append(payload):
            self._count_dropped(f"the backlog {self.backlog.path} is full")
        self._wake_sender.set()

    def close(self) -> None:
        if not self._threads:
            return
        self._flush()
        self._closed.set()
        self._wake_threads()
        for thread in self._threads:
            thread.join(timeout=1)
        wait([self._connection.publish("health", self._offline, retain=True)], timeout=1)
        self._connection.close()
        if count := len(self.backlog):
            print_message(f"{count} events wait in {self.backlog.path}; the next run with this --mqtt sends them.")
        if self.dropped_count:
            print_message(f"{self.dropped_count} events were dropped, and did not reach {self._connection.name}.")

    def raise_for_undelivered(self) -> None:
        if len(self.backlog) or self.dropped_count:
            cause = self._get_error() or "see the messages above"
            raise BusyError(f"{self._connection.name} did not get every event: {cause}; check the broker")

    def _get_error(self) -> str | None:
        return self._connection.error or self._rejections.get("events") or self._rejections.get("health")

    def _wake_threads(self) -> None:
        self._wake_sender.set()
        self._wake_reporter.set()

    def _flush(self) -> None:
        previous_count, deadline = 0, 0.0
        while count := len(self.backlog):
            if count != previous_count:
                previous_count, deadline = count, time.monotonic() + FLUSH_TIMEOUT_SECONDS
            if time.monotonic() > deadline:
                return
            time.sleep(0.02)

    def _run_sender(self) -> None:
        while not self._closed.is_set():
            self._wake_sender.wait(RETRY_SECONDS)
            self._wake_sender.clear()
            # A full disk fails the backlog only temporarily; `write` reports it.
            with suppress(Timeout, RtiodError), self._sender_lock:
                while self._connection.is_connected and not self._closed.is_set() and self._send_batch():
                    pass

    def _send_batch(self) -> bool:
        """Publish the oldest messages, and return whether to continue without waiting."""
        is_retry = self._disconnect_count or "events" in self._rejections
        messages = self.backlog.read_oldest(1 if is_retry else _BATCH_SIZE)
        futures = [self._connection.publish("events", payload) for _, payload in messages]
        errors = [self._record_outcome("events", future) for future in futures]
        self.backlog.remove([message_id for (message_id, _), error in zip(messages, errors, strict=True) if not error])
        if not any(errors):
            self._disconnect_count = 0
            return bool(messages)
        (message_id, payload), error = next(pair for pair in zip(messages, errors, strict=True) if pair[1])
        self._disconnect_count += isinstance(error, ConnectionError)
        is_too_large = isinstance(error, MessageTooLargeError)
        if not is_too_large and self._disconnect_count <= _MAX_DISCONNECTS:
            return False
        self._disconnect_count = 0
        if self._remove_crop(message_id, payload):
            return True
        if is_too_large:
            self.backlog.remove([message_id])
            self._count_dropped(str(error))
        else:  # the network may be at fault, so the event is kept
            self.backlog.move_to_end(message_id)
        return True

    def _remove_crop(self, message_id: int, payload: bytes) -> bool:
        """Return whether the message still had a crop."""
        record = json.loads(payload)
        if not record["crop_base64"]:
            return False
        self.backlog.replace(message_id, json.dumps(record | {"crop_base64": ""}).encode())
        print_message(f"Event {record['id']} is too large for {self._connection.name}; it is sent without its crop.")
        return True

    def _run_reporter(self, get_health: Callable[[], dict[str, Any]]) -> None:
        while not self._closed.is_set():
            if self._connection.is_connected:
                health = get_health() | {
                    "mqtt_backlog": len(self.backlog),
                    "mqtt_dropped": self.dropped_count,
                    "mqtt_error": self._get_error(),
                    "time": round(time.time(), 3),
                }
                self._record_outcome("health", self._connection.publish("health", json.dumps(health).encode(), True))
            self._wake_reporter.wait(HEALTH_SECONDS)
            self._wake_reporter.clear()

    def _record_outcome(self, topic: str, future: Future[None]) -> BaseException | None:
        """Wait for the broker's answer and return the error, printing a rejection when it first occurs."""
        error = future.exception()
        if error is None:
            self._rejections.pop(topic, None)
        elif isinstance(error, MessageRejectedError) and self._rejections.get(topic) != str(error):
            self._rejections[topic] = str(error)
            print_message(f"{self._connection.name}: {error}.")
        return error

    def _count_dropped(self, cause: str) -> None:
        self.dropped_count += 1
        if self.dropped_count % 1000 == 1:
            print_message(f"An event was dropped, {self.dropped_count} so far: {cause}.")
