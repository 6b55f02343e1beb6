"""Runs `serve` in a thread of the test process, which avoids a process start."""

import os
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from threading import Event
from unittest.mock import patch

import httpx

from rtiod_runtime.serve import serve
from rtiod_runtime.web.listener import TOKEN_VARIABLE, WRITE_TOKEN_VARIABLE, Listener
from support import parse_json_lines, wait_until

READ_TOKEN, WRITE_TOKEN = "r" * 16, "w" * 16


@contextmanager
def serve_in_thread(model, *sources, **options):
    """Yield the future of `serve`, and a function that returns the frame records so far."""
    stop, output_path = Event(), model.with_name("out.jsonl")
    with ThreadPoolExecutor(1) as pool:
        server = pool.submit(serve, list(map(str, sources)), model, stop=stop, out=output_path, **options)
        try:
            yield server, lambda: parse_json_lines(output_path.read_text()) if output_path.exists() else []
        finally:
            stop.set()
            server.result()


@contextmanager
def start_web_server(model, *sources, token="", write_token="", read_only=False, port=0, loop=True, **options):
    """Yield an HTTP client that sends the most privileged configured token. `client.listener` is the Listener."""
    with patch.dict(os.environ, {TOKEN_VARIABLE: token, WRITE_TOKEN_VARIABLE: write_token}):
        listener = Listener.open("127.0.0.1", port, read_only=read_only)
    headers = {"Authorization": f"Bearer {write_token or token}"} if write_token or token else {}
    with (
        serve_in_thread(model, *sources, listener=listener, loop=loop, realtime=True, **options) as (server, _),
        httpx.Client(base_url=listener.url, headers=headers, trust_env=False, timeout=120) as client,
    ):
        client.listener = listener
        server.add_done_callback(lambda _: listener.socket.close())
        wait_until(lambda: all(source["frames"] for source in client.get("health").json()["sources"]))
        yield client


def wait_for_job(client, response):
    """Return the final record of the job that `response` created, once its version is being served."""
    assert response.status_code == 202, response.text
    path = f"jobs/{response.json()['id']}"
    wait_until(lambda: client.get(path).json()["state"] not in ("waiting", "running"), 240)
    job = client.get(path).json()
    wait_until(lambda: job["version"] in (None, client.get("model").json()["version"]))
    return job


def get_class_names(client):
    return {record["name"] for record in client.get("classes").json()}
