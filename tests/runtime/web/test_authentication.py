"""Read and write access to the HTTP server."""

import os
import re
import socket
import subprocess

import pytest

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.web.listener import Listener
from rtiod_runtime.web.peer_credentials import find_peer_uid
from rtiod_runtime.web.server import print_urls
from web_support import READ_TOKEN, WRITE_TOKEN, start_web_server

NOBODY_UID = 65534


def assert_write_access(client, is_expected):
    """Check every route that is tagged as teaching, and that no other route modifies anything."""
    assert client.get("access").json()["may_write"] == is_expected
    for path, operations in client.get("openapi.json").json()["paths"].items():
        for method, operation in operations.items():
            if "teaching" not in operation["tags"]:
                assert method == "get" or path == "/detect"
                continue
            response = client.request(method, re.sub(r"\{\w+\}", "0", path), json={"unknown": 1})
            assert (response.status_code != 403, response.status_code < 500) == (is_expected, True), path


@pytest.mark.parametrize(
    ("options", "sent_token", "is_expected"),
    [
        ({}, None, True),
        ({"read_only": True}, None, False),
        ({"token": READ_TOKEN}, READ_TOKEN, False),
        ({"token": READ_TOKEN, "write_token": WRITE_TOKEN}, READ_TOKEN, False),
        ({"token": READ_TOKEN, "write_token": WRITE_TOKEN}, WRITE_TOKEN, True),
        ({"write_token": WRITE_TOKEN, "read_only": True}, WRITE_TOKEN, False),
    ],
)
def test_write_access_follows_configured_tokens(options, sent_token, is_expected, tiny):
    with start_web_server(tiny, **options) as client:
        if sent_token:
            client.headers["Authorization"] = f"Bearer {sent_token}"
        assert_write_access(client, is_expected)


def test_write_access_for_other_uid_needs_generated_token(tiny, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.web.authentication.find_peer_uid", lambda *_: os.geteuid() + 1)
    with start_web_server(tiny) as client:
        assert_write_access(client, False)
        client.headers["Authorization"] = f"Bearer {client.listener.write_url.partition('#token=')[2]}"
        assert_write_access(client, True)


@pytest.mark.skipif(os.geteuid() != 0, reason="only root can start a process as another user")
def test_rollback_from_real_other_account_is_refused(tiny):
    with start_web_server(tiny) as client:
        script = f"exec 3<>/dev/tcp/127.0.0.1/{client.base_url.port}; cat >&3; head -1 <&3"
        request = b"POST /rollback HTTP/1.1\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{}"
        assert b" 403 " in subprocess.check_output(["bash", "-c", script], input=request, user=NOBODY_UID, cwd="/")
        assert client.get("updates").json()["jobs"] == []


@pytest.mark.parametrize(("family", "host"), [(socket.AF_INET, "127.0.0.1"), (socket.AF_INET6, "::1")])
def test_find_peer_uid_identifies_only_open_connections(family, host):
    try:
        server = socket.create_server((host, 0), family=family)
    except OSError:
        pytest.skip(f"{host} is not configured")
    with server, socket.create_connection(server.getsockname()[:2]) as connection:
        addresses = connection.getsockname()[:2], server.getsockname()[:2]
        assert find_peer_uid(*addresses) == os.geteuid()
        connection.close()
        assert find_peer_uid(*addresses) is None


@pytest.mark.parametrize(("mode", "is_printed"), [(0o600, True), (0o644, False)])
def test_print_urls_to_world_readable_log_omits_token(mode, is_printed, capfd):
    listener = Listener.open("127.0.0.1", 0)
    with listener.socket:
        os.fchmod(2, mode)  # capfd's temporary file
        print_urls(listener)
        log = capfd.readouterr().err
        assert (listener.url in log, listener.write_token in log) == (True, is_printed)


def test_requests_from_other_sites_are_refused(tiny):
    with start_web_server(tiny) as client:
        for headers in (
            {"Host": "rebound.example"},
            {"Origin": "http://other.example"},
            {"Origin": "null"},
            {"Sec-Fetch-Site": "same-site"},
        ):
            for method, path in (("GET", "sources/0/frame.jpg"), ("POST", "detect"), ("POST", "rollback")):
                assert client.request(method, path, headers=headers, json={}).status_code == 403


def test_routes_with_wrong_token_are_unauthorized(tiny, capfd):
    with start_web_server(tiny, token=READ_TOKEN) as client:
        for path in ("", "health", "metrics", "events", "sources/0/frame.jpg", "sources/0/view", "static/page.js"):
            assert client.get(path, headers={"Authorization": "Bearer wrong"}).status_code == 401
        assert client.get("model", auth=("any", READ_TOKEN)).status_code == 200
        assert "RTIOD_WRITE_TOKEN" in client.post("rollback", json={}).json()["detail"]
    assert READ_TOKEN not in capfd.readouterr().err


@pytest.mark.parametrize(
    ("host", "token", "write_token", "expected_message"),
    [
        ("0.0.0.0", "", "", "needs a token"),
        ("127.0.0.1", "short", "", "too short"),
        ("127.0.0.1", READ_TOKEN, READ_TOKEN, "readers could write"),
    ],
)
def test_listener_with_unsafe_configuration_raises(host, token, write_token, expected_message, monkeypatch):
    monkeypatch.setenv("RTIOD_TOKEN", token)
    monkeypatch.setenv("RTIOD_WRITE_TOKEN", write_token)
    with pytest.raises(RtiodError, match=expected_message):
        Listener.open(host, 0)
