"""Keeps one replica and the broker equal: publishes local changes, applies remote ones, and reports the outcome."""

import random
import time
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, wait
from concurrent.futures import TimeoutError as FutureTimeoutError
from contextlib import contextmanager
from datetime import datetime, timezone
from threading import Event, Thread
from typing import Protocol

from rtiod_runtime.errors import BusyError, RtiodError
from rtiod_runtime.fleet.broker_mirror import BrokerMirror
from rtiod_runtime.fleet.status import (
    HEARTBEAT_SECONDS,
    FleetStatus,
    VehicleReport,
    compute_change_digest,
    list_problems,
)
from rtiod_runtime.utils.progress import print_message
from rtiod_runtime.utils.vehicle_id import resolve_vehicle_id

_POLL_SECONDS = 0.1
_PUBLISH_WINDOW = 20
_REPUBLISH_SECONDS = 10.0  # minimum interval between two attempts at one change
_MAX_REFILL_DELAY_SECONDS = 2.0  # random, so that vehicles do not all refill an empty broker at once
_MIN_REPORT_INTERVAL_SECONDS = 0.5
_RETRY_SECONDS = 5.0
_EXCHANGE_TIMEOUT_SECONDS = 30.0  # without progress
_SHUTDOWN_TIMEOUT_SECONDS = 2.0

GetSourceHealth = Callable[[], Mapping[str, str]]


class Replica(Protocol):
    """One vehicle's set of changes. The attributes are current as of the last call."""

    embedding_id: str
    model_id: str
    changes: dict[str, bytes]  # the encoded changes that the vehicle serves, by id
    held_back: dict[str, str]  # reason by change id
    refused: dict[str, str]

    def refresh(self) -> None:
        """Update the attributes after a change by another process."""

    def apply_changes(self, contents: Mapping[str, bytes]) -> None:
        """Serve, hold back or refuse each of `contents`. Raise BusyError if another writer has the model."""


class FleetService:
    def __init__(self, replica: Replica, address: str, vehicle_id: str | None, *, watch_vehicles: bool = False) -> None:
        """Raises RtiodError if `address` or the fleet key is invalid. `get_status` needs `watch_vehicles`."""
        self.published_count = 0
        self._replica, self._vehicle_id = replica, resolve_vehicle_id(vehicle_id)
        self._mirror = BrokerMirror(address, watch_vehicles=watch_vehicles)
        self._get_source_health: GetSourceHealth = dict
        self._in_flight: dict[str, Future[None]] = {}
        self._attempt_times: dict[str, float] = {}
        self._unpublished: dict[str, str] = {}
        self._error: str | None = None

    def get_status(self) -> FleetStatus:
        status = self._mirror.get_status()
        return status.model_copy(update={"error": status.error or self._error})

    @contextmanager
    def run_in_background(self, get_source_health: GetSourceHealth = dict) -> Iterator["FleetService"]:
        """Replicate on a thread until the context ends, across broker outages."""
        self._get_source_health, stop = get_source_health, Event()
        thread = Thread(target=self._run, args=(stop,), name="fleet", daemon=True)
        thread.start()
        try:
            yield self
        finally:
            stop.set()
            thread.join(2 * _SHUTDOWN_TIMEOUT_SECONDS)

    def exchange_once(self) -> VehicleReport:
        """Apply all of the broker's changes and publish all local ones. Raises BusyError if the broker fails."""
        with self._mirror:
            while True:
                _wait_for_messages(self._mirror)
                if self._mirror.is_synchronized:
                    self._replica.refresh()
                    self._apply_remote_changes()
                    if not self._publish_local_changes():
                        break
            report = self._create_report(online=False)
            try:
                self._mirror.publish_report(report).result(_EXCHANGE_TIMEOUT_SECONDS)
            except (OSError, FutureTimeoutError) as error:
                raise BusyError(f"{self._mirror.name} did not acknowledge the status ({error}); try again") from None
            return report

    def _run(self, stop: Event) -> None:
        refill_time, report_time, last_report = None, 0.0, None
        with self._mirror:
            while not stop.is_set():
                self._mirror.process_messages(_POLL_SECONDS)
                if not self._mirror.is_synchronized:
                    refill_time, last_report = None, None
                    self._attempt_times.clear()
                    continue
                now = time.monotonic()
                refill_time = refill_time or now + random.uniform(0, _MAX_REFILL_DELAY_SECONDS)
                if not self._replicate(may_publish=now >= refill_time):
                    stop.wait(_RETRY_SECONDS)
                if now - report_time >= _MIN_REPORT_INTERVAL_SECONDS:
                    report = self._create_report(online=True)
                    content = report.model_dump(exclude={"last_seen"})
                    if content != last_report or now - report_time >= HEARTBEAT_SECONDS:
                        self._mirror.publish_report(report)
                        report_time, last_report = now, content
            if self._mirror.is_synchronized:
                wait([self._mirror.publish_report(self._create_report(online=False))], _SHUTDOWN_TIMEOUT_SECONDS)

    def _replicate(self, may_publish: bool) -> bool:
        """Return False after an error in the model directory, which must not end the stream."""
        try:
            self._replica.refresh()
            if may_publish:
                self._publish_local_changes()
            self._apply_remote_changes()
        except BusyError:  # a local update is running; the next poll tries again
            pass
        except (RtiodError, OSError) as error:
            if str(error) != self._error:
                print_message(f"The fleet's changes cannot be applied: {error}")
            self._error = str(error)
            return False
        self._error = None
        return True

    def _apply_remote_changes(self) -> None:
        replica, remote = self._replica, self._mirror.changes
        if new_ids := remote.keys() - replica.changes.keys() - replica.held_back.keys() - replica.refused.keys():
            replica.apply_changes({change_id: remote[change_id] for change_id in new_ids})
            self._mirror.last_activity_time = time.monotonic()

    def _publish_local_changes(self) -> set[str]:
        """Publish up to a window of the changes that the broker lacks. Return those that it has not rejected."""
        for change_id, future in list(self._in_flight.items()):
            if future.done():
                del self._in_flight[change_id]
                if isinstance(error := future.exception(), RtiodError):
                    self._unpublished[change_id] = str(error)
                elif error:  # the connection was lost
                    self._attempt_times.pop(change_id, None)
                else:
                    self.published_count += 1
        local, now = self._replica.changes, time.monotonic()
        missing_ids = local.keys() - self._mirror.changes.keys()
        self._unpublished = {key: reason for key, reason in self._unpublished.items() if key in missing_ids}
        self._attempt_times = {key: at for key, at in self._attempt_times.items() if now - at < _REPUBLISH_SECONDS}
        due_ids = list(missing_ids - self._attempt_times.keys() - self._in_flight.keys())
        # In random order, so that vehicles that refill at the same time send different changes.
        for change_id in random.sample(due_ids, min(len(due_ids), _PUBLISH_WINDOW - len(self._in_flight))):
            self._in_flight[change_id] = self._mirror.publish_change(change_id, local[change_id])
            self._attempt_times[change_id] = now
        return (missing_ids | self._in_flight.keys()) - self._unpublished.keys()

    def _create_report(self, online: bool) -> VehicleReport:
        replica = self._replica
        return VehicleReport(
            vehicle_id=self._vehicle_id,
            last_seen=datetime.now(timezone.utc),
            online=online,
            embedding_id=replica.embedding_id,
            model_id=replica.model_id,
            change_count=len(replica.changes),
            change_digest=compute_change_digest(replica.changes),
            held_back=list_problems(replica.held_back),
            refused=list_problems({**self._mirror.invalid, **replica.refused}),
            unpublished=list_problems(self._unpublished),
            sources=dict(self._get_source_health()),
        )


def fetch_fleet_status(address: str) -> FleetStatus:
    """Read the vehicles' retained reports. Raises BusyError if the broker fails."""
    with BrokerMirror(address, watch_vehicles=True) as mirror:
        while not mirror.is_synchronized:
            _wait_for_messages(mirror)
        return mirror.get_status()


def _wait_for_messages(mirror: BrokerMirror) -> None:
    """Process one batch. Raise BusyError if the broker has failed or is silent."""
    mirror.process_messages(_POLL_SECONDS)
    if mirror.error:
        raise BusyError(f"{mirror.error}; check the broker, and run this again")
    if time.monotonic() - mirror.last_activity_time > _EXCHANGE_TIMEOUT_SECONDS:
        raise BusyError(f"{mirror.name} does not answer; check the broker and its access rules, and run this again")
