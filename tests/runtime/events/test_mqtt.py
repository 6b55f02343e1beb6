import signal
from contextlib import contextmanager
from unittest.mock import Mock

import pytest
from prometheus_client import CollectorRegistry

from broker import PASSWORD, Broker
from rtiod_runtime.errors import BusyError, RtiodError
from rtiod_runtime.events import mqtt
from rtiod_runtime.events.event import ObjectEvent
from support import wait_until


@pytest.fixture
def broker(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    monkeypatch.setattr(mqtt, "FLUSH_TIMEOUT_SECONDS", 0.1)
    monkeypatch.setattr("rtiod_runtime.utils.mqtt._RECONNECT_SECONDS", 0.1)
    monkeypatch.setattr(mqtt, "RETRY_SECONDS", 0.1)
    monkeypatch.setattr(mqtt, "HEALTH_SECONDS", 0.2)
    return Broker(tmp_path)


@contextmanager
def open_publisher(url):
    publisher = mqtt.MqttPublisher(url, "van")
    publisher.connect(CollectorRegistry(), dict)
    try:
        yield publisher
    finally:
        publisher.close()


def write_events(publisher, ids, crop=b"jpeg", **fields):
    for event_id in ids:
        publisher.write(ObjectEvent({"status": "ended", "id": event_id, **fields}, crop))


def get_event_ids(broker):
    return list(dict.fromkeys(event["id"] for event in broker.get_messages("events")))


def test_publisher_backlog_survives_restart_in_order(broker):
    with open_publisher(broker.url) as publisher:
        write_events(publisher, range(25))
    with pytest.raises(BusyError, match="did not get every event"):
        publisher.raise_for_undelivered()
    with open_publisher(broker.url) as publisher, broker.run():
        write_events(publisher, [25])
        wait_until(lambda: len(get_event_ids(broker)) == 26 and not len(publisher.backlog))
    assert get_event_ids(broker) == list(range(26))
    publisher.raise_for_undelivered()


def test_publisher_denied_topic_is_reported_and_loses_nothing(broker, capsys):
    with broker.run(writable="health"), open_publisher(broker.url) as publisher:
        write_events(publisher, range(3))
        wait_until(lambda: any(health.get("mqtt_error") for health in broker.get_messages("health")))
    with pytest.raises(BusyError, match=r"fleet/7/events was rejected \(Not authorized\)"):
        publisher.raise_for_undelivered()
    with broker.run(), open_publisher(broker.url):
        wait_until(lambda: get_event_ids(broker) == [0, 1, 2])
    assert PASSWORD not in capsys.readouterr().err


def test_publisher_denied_will_topic_is_reported_and_events_flow(broker, capsys):
    with broker.run(writable="events"), open_publisher(broker.url) as publisher:
        write_events(publisher, [0])
        wait_until(lambda: get_event_ids(broker) == [0])
    assert "fleet/7/health was rejected (Not authorized)" in capsys.readouterr().err


@pytest.mark.parametrize("setting", ["max_packet_size 2000", "message_size_limit 2000"])
def test_publisher_oversized_events_do_not_block_later_ones(setting, broker):
    with broker.run(setting), open_publisher(broker.url) as publisher:
        write_events(publisher, [0], crop=bytes(5000))
        write_events(publisher, [1], source="a" * 5000)
        write_events(publisher, [2])
        wait_until(lambda: len(get_event_ids(broker)) == 2 and not len(publisher.backlog))
    assert {event["id"]: bool(event["crop_base64"]) for event in broker.get_messages("events")} == {0: False, 2: True}
    assert publisher.dropped_count == 1


def test_publisher_frozen_broker_neither_blocks_nor_exceeds_backlog_limit(broker, monkeypatch, capsys):
    monkeypatch.setattr(mqtt, "MAX_BACKLOG_BYTES", 10_000_000)
    with broker.run() as process, open_publisher(broker.url) as publisher:
        wait_until(lambda: broker.get_messages("health"))
        process.send_signal(signal.SIGSTOP)
        write_events(publisher, range(20), crop=bytes(700_000))  # more than the socket buffers hold
        assert publisher.backlog.path.stat().st_size <= 10_000_000
        assert publisher.dropped_count == 10
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: get_event_ids(broker) == list(range(10)))
        wait_until(lambda: broker.get_messages("health")[-1]["mqtt_dropped"] == 10)
    assert "10 events were dropped" in capsys.readouterr().err


def test_publisher_wrong_password_is_reported(broker):
    with broker.run(), open_publisher(broker.url.replace(PASSWORD, "wrong")) as publisher:
        write_events(publisher, [0])
        wait_until(lambda: publisher._connection.error)
    with pytest.raises(BusyError, match=r"refuses the connection \(Not authorized\)"):
        publisher.raise_for_undelivered()


def test_publisher_after_temporary_backlog_error_resumes_sending(broker, monkeypatch):
    with broker.run(), open_publisher(broker.url) as publisher:
        with monkeypatch.context() as patch:
            patch.setattr(publisher.backlog, "read_oldest", failing_read := Mock(side_effect=RtiodError("disk full")))
            write_events(publisher, [0])
            wait_until(lambda: failing_read.called)
        wait_until(lambda: get_event_ids(broker) == [0])
