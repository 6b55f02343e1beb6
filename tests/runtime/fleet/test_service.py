import random
import signal
from contextlib import ExitStack

import pytest

from change_factories import create_empty_log, record_examples
from fleet_support import FLEET_KEY, PREFIX, FleetBroker, MemoryReplica, open_link
from rtiod_runtime.errors import BusyError, RtiodError
from rtiod_runtime.fleet import broker_mirror, service
from rtiod_runtime.fleet.service import FleetService, fetch_fleet_status
from rtiod_runtime.model_store.change import ChangeHeader, create_change
from support import wait_until


@pytest.fixture(autouse=True)
def fleet_environment(monkeypatch):
    monkeypatch.setenv("RTIOD_FLEET_KEY", FLEET_KEY)
    monkeypatch.setattr(service, "_MAX_REFILL_DELAY_SECONDS", 0.1)
    monkeypatch.setattr(service, "_REPUBLISH_SECONDS", 0.3)


@pytest.fixture
def broker():
    with FleetBroker().run() as running:
        yield running


def create_changes(count, embedding_id="base"):
    return [create_change(ChangeHeader(embedding_id=embedding_id, clock=clock)) for clock in range(count)]


def get_topic(change, prefix=PREFIX):
    return f"{prefix}/changes/{change.id[0]}/{change.id}"


def exchange_changes(url, changes=(), vehicle_id="van"):
    replica = MemoryReplica(changes)
    return replica, FleetService(replica, url, vehicle_id).exchange_once()


def test_exchange_new_vehicle_receives_more_than_the_broker_queue_holds(broker):
    changes = create_changes(1500)
    exchange_changes(broker.url, changes)
    assert exchange_changes(broker.url)[0].changes.keys() == {change.id for change in changes}


@pytest.mark.parametrize("seed", range(3))
def test_service_random_partitions_and_broker_losses_converge(seed):
    rng, broker = random.Random(seed), FleetBroker()
    replicas, connections = [MemoryReplica() for _ in range(4)], [ExitStack() for _ in range(4)]
    changes = []

    def reconnect(index):
        connections[index].close()
        connections[index].enter_context(FleetService(replicas[index], broker.url, f"van-{index}").run_in_background())

    with ExitStack() as cleanup:
        broker_process = cleanup.enter_context(ExitStack())
        for connection in connections:
            cleanup.enter_context(connection)
        broker_process.enter_context(broker.run())
        for step in range(24):
            index, action = rng.randrange(4), rng.random()
            changes += record_examples(create_empty_log(), f"class {step}", step).changes.values()
            replicas[index].add_change(changes[-1])
            if action < 0.5:
                reconnect(index)
            elif action < 0.8:
                connections[index].close()
            else:
                broker_process.close()
                broker_process.enter_context(broker.run())
        for index in range(4):
            reconnect(index)
        expected = {change.id: change.content for change in changes}
        wait_until(lambda: all(replica.changes == expected for replica in replicas))


def test_service_broker_restarts_empty_refills_it():
    broker, changes = FleetBroker(), create_changes(30)
    with FleetService(MemoryReplica(changes), broker.url, "van").run_in_background():
        for _ in range(2):
            with broker.run():
                wait_until(lambda: fetch_fleet_status(broker.url).change_count == len(changes))


def test_service_reconnect_downloads_only_missed_changes(broker):
    *changes, missed = create_changes(101)
    exchange_changes(broker.url, changes)
    with open_link(broker) as link, FleetService(replica := MemoryReplica(), link.url, "a").run_in_background() as van:
        wait_until(lambda: len(replica.changes) == 100)
        link.is_up, first_bytes = False, link.downloaded_bytes
        wait_until(lambda: not van.get_status().connected)
        exchange_changes(broker.url, [missed])
        link.is_up = True
        wait_until(lambda: len(replica.changes) == 101)
        assert link.downloaded_bytes - first_bytes < first_bytes / 10
        assert van.get_status().change_count == 101


def test_service_reconnect_during_fetch_receives_every_change(broker):
    exchange_changes(broker.url, create_changes(200))
    with open_link(broker) as link:
        link.drop_at_bytes = 20_000
        with FleetService(replica := MemoryReplica(), link.url, "a").run_in_background():
            wait_until(lambda: replica.changes)
    assert (len(replica.changes), link.drop_at_bytes) == (200, None)


def test_service_reconnect_after_queue_overflow_fetches_everything(monkeypatch):
    monkeypatch.setattr(broker_mirror, "_BURST_MESSAGE_COUNT", 80)
    changes, replica = create_changes(150), MemoryReplica()
    with FleetBroker().run("max_queued_messages 100") as broker, open_link(broker) as link:
        monkeypatch.setattr(broker_mirror, "_PAGE_MESSAGE_COUNT", 25)
        exchange_changes(broker.url, changes[:1])
        with FleetService(replica, link.url, "a").run_in_background() as van:
            wait_until(lambda: replica.changes)
            link.is_up = False
            wait_until(lambda: not van.get_status().connected)
            exchange_changes(broker.url, changes)
            link.is_up = True
            wait_until(lambda: len(replica.changes) == 150, 30)


def test_service_broker_restarts_from_older_snapshot_refills_it(tmp_path):
    broker, (old, *new) = FleetBroker(), create_changes(3)
    settings = "persistence true", f"persistence_location {tmp_path}/"
    with FleetService(replica := MemoryReplica([old]), broker.url, "a").run_in_background() as van:
        with broker.run(*settings):
            wait_until(lambda: van.get_status().change_count == 1)
            broker.process.send_signal(signal.SIGUSR1)  # saves the retained messages and the session
            wait_until((tmp_path / "mosquitto.db").exists)
            for change in new:
                replica.add_change(change)
            wait_until(lambda: van.get_status().change_count == 3)
        with broker.run(*settings):
            wait_until(lambda: fetch_fleet_status(broker.url).change_count == 3, 30)


@pytest.mark.parametrize("payload", [b"", b"not signed" * 10])
def test_service_change_deleted_or_overwritten_restores_it(payload, broker):
    (change,) = create_changes(1)
    with FleetService(MemoryReplica([change]), broker.url, "van").run_in_background():
        wait_until(lambda: exchange_changes(broker.url)[0].changes)
        broker.publish_retained(get_topic(change), payload)
        wait_until(lambda: exchange_changes(broker.url)[0].changes)


def test_exchange_unsigned_altered_or_moved_messages_are_refused(broker, monkeypatch):
    unsigned, altered, moved, other_key = create_changes(4)
    exchange_changes(f"{broker.url}-2", [altered, moved])
    broker.publish_retained(get_topic(unsigned), unsigned.content)
    broker.publish_retained(get_topic(altered), broker.read_retained(get_topic(altered, "depot-2")).payload + b" ")
    broker.publish_retained(get_topic(moved), broker.read_retained(get_topic(moved, "depot-2")).payload)
    with monkeypatch.context() as patch:
        patch.setenv("RTIOD_FLEET_KEY", "00" * 32)
        exchange_changes(broker.url, [other_key], "stranger")
    assert "RTIOD_FLEET_KEY" in fetch_fleet_status(broker.url).error
    replica, report = exchange_changes(broker.url)
    assert (replica.changes, ["signature" in problem.reason for problem in report.refused]) == ({}, [True] * 4)
    assert [vehicle.vehicle_id for vehicle in fetch_fleet_status(broker.url).vehicles] == ["van"]


def test_status_compares_each_vehicle_with_its_base_models_changes(broker):
    first, second = create_changes(2)
    exchange_changes(broker.url, [first], "stale")
    live = FleetService(MemoryReplica([second]), broker.url, "live", watch_vehicles=True)
    with live.run_in_background(lambda: {"camera 0": "black"}):
        expected = [("live", True, True, {"camera 0": "black"}), ("stale", False, False, {})]
        wait_until(
            lambda: [(v.vehicle_id, v.online, v.up_to_date, v.sources) for v in live.get_status().vehicles] == expected
        )
    exchange_changes(broker.url, create_changes(1, "other base"), "other")
    vehicle = fetch_fleet_status(broker.url).vehicles[0]
    assert (vehicle.vehicle_id, vehicle.online, vehicle.up_to_date) == ("live", False, True)


def test_status_replayed_report_is_ignored(broker):
    exchange_changes(broker.url)
    old_report = broker.read_retained(f"{PREFIX}/vehicles/van")
    exchange_changes(broker.url, create_changes(1))
    watcher = FleetService(MemoryReplica(), broker.url, "watcher", watch_vehicles=True)
    with watcher.run_in_background():
        wait_until(lambda: len(watcher.get_status().vehicles) == 2)
        broker.publish_retained(old_report.topic, old_report.payload)
        exchange_changes(broker.url, vehicle_id="witness")
        wait_until(lambda: len(watcher.get_status().vehicles) == 3)
        assert watcher.get_status().vehicles[0].change_count == 1


def test_exchange_change_over_broker_limit_is_reported_and_blocks_no_other():
    large = create_change(ChangeHeader(embedding_id="base", removals=tuple(map(str, range(2000)))))
    with FleetBroker().run("max_packet_size 4000") as broker:
        _, report = exchange_changes(broker.url, [large, *create_changes(3)])
        assert [problem.change_id for problem in report.unpublished] == [large.id]
        assert fetch_fleet_status(broker.url).change_count == 3
    with pytest.raises(RtiodError, match="size limit"):
        report.raise_for_unpublished()


def test_exchange_broker_denies_writing_raises(tmp_path):
    (tmp_path / "acl").write_text("topic read #\n")
    with FleetBroker().run(f"acl_file {tmp_path}/acl") as broker, pytest.raises(BusyError, match="denies writing"):
        exchange_changes(broker.url, create_changes(1))


def test_exchange_broker_down_raises():
    with pytest.raises(BusyError, match="cannot be reached"):
        exchange_changes(FleetBroker().url)


@pytest.mark.parametrize("key", ["", "abc", "z" * 64])
def test_service_invalid_key_raises(key, monkeypatch):
    monkeypatch.setenv("RTIOD_FLEET_KEY", key)
    with pytest.raises(RtiodError, match="RTIOD_FLEET_KEY is not"):
        FleetService(MemoryReplica(), FleetBroker().url, "van")
