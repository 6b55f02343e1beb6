"""Refusals that the installed Mosquitto cannot produce, from a fake broker that only answers CONNECT."""

import socket

import pytest

from rtiod_runtime.utils.mqtt import MqttConnection
from support import wait_until

WILL_FLAG = 0x04


@pytest.fixture
def server():
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        yield server


@pytest.fixture
def connection(server):
    connection = MqttConnection(f"mqtt://127.0.0.1:{server.getsockname()[1]}/van", "--mqtt", will=("health", b"off"))
    connection.start()
    yield connection
    connection.close()


def answer_connect(server, connack):
    """Return the accepted socket, and the CONNECT packet's protocol level and flags."""
    client, _ = server.accept()
    level, flags = client.recv(1024).partition(b"MQTT")[2][:2]
    client.sendall(bytes([0x20, len(connack), *connack]))
    return client, level, flags


@pytest.mark.parametrize(("reason", "keeps_will"), [(0x87, False), (0x88, True)], ids=["unauthorized", "unavailable"])
def test_connection_omits_will_only_after_authorization_failure(reason, keeps_will, server, connection, capsys):
    first, _, first_flags = answer_connect(server, [0, reason, 0])
    second, _, second_flags = answer_connect(server, [0, 0, 0])
    with first, second:
        wait_until(lambda: connection.is_connected)
        connection.close()
    assert (bool(first_flags & WILL_FLAG), bool(second_flags & WILL_FLAG)) == (True, keeps_will)
    assert ("allow writing to van/health" in capsys.readouterr().err) != keeps_will


def test_connection_broker_without_mqtt_5_falls_back_with_message(server, connection, capsys):
    first, first_level, _ = answer_connect(server, [0, 1])
    second, second_level, _ = answer_connect(server, [0, 0])
    with first, second:
        wait_until(lambda: connection.is_connected)
        future = connection.publish("events", b"{}")
    assert isinstance(future.exception(60), ConnectionError)
    assert (first_level, second_level) == (5, 4)
    assert "cannot report a denied topic" in capsys.readouterr().err
