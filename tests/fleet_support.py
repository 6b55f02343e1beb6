"""A real Mosquitto without persistence, and in-memory vehicles, for fleet tests and benchmarks."""

import select
import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path
from socketserver import BaseRequestHandler, ThreadingTCPServer
from tempfile import TemporaryDirectory
from threading import Thread

from paho.mqtt import publish, subscribe

from support import find_program, wait_until

FLEET_KEY = "5a" * 32
PREFIX = "depot"


class FleetBroker:
    """Each `run` starts with no retained messages, on the same loopback port."""

    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"mqtt://127.0.0.1:{self.port}/{PREFIX}"

    @contextmanager
    def run(self, *settings):
        with TemporaryDirectory() as directory:
            config = Path(directory, "mosquitto.conf")
            lines = [f"listener {self.port} 127.0.0.1", "allow_anonymous true", "user root", *settings]
            config.write_text("\n".join([*lines, ""]))
            with subprocess.Popen([find_program("mosquitto"), "-c", config], stderr=subprocess.DEVNULL) as self.process:
                try:
                    wait_until(self._is_listening)
                    yield self
                finally:
                    self.process.kill()

    def publish_retained(self, topic, payload):
        """Publish `payload` as given, like an account without the fleet's key."""
        publish.single(topic, payload, qos=1, retain=True, hostname="127.0.0.1", port=self.port)

    def read_retained(self, topic):
        return subscribe.simple(topic, hostname="127.0.0.1", port=self.port)

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0


class _Forwarder(BaseRequestHandler):
    def handle(self):
        link = self.server
        with suppress(OSError), socket.create_connection(("127.0.0.1", link.broker_port)) as broker:
            peers = {self.request: broker, broker: self.request}
            while link.is_up:
                for source in select.select(list(peers), [], [], 0.02)[0]:
                    if not (content := source.recv(1 << 16)) or not link.is_up:
                        return
                    link.downloaded_bytes += len(content) * (source is broker)
                    if link.drop_at_bytes and link.downloaded_bytes > link.drop_at_bytes:
                        link.drop_at_bytes = None
                        return
                    peers[source].sendall(content)


@contextmanager
def open_link(broker):
    """Yield a TCP proxy at `url`. It drops connections while `is_up` is False, and once at `drop_at_bytes`."""
    with ThreadingTCPServer(("127.0.0.1", 0), _Forwarder) as link:
        link.broker_port, link.is_up, link.downloaded_bytes, link.drop_at_bytes = broker.port, True, 0, None
        link.url = f"mqtt://127.0.0.1:{link.server_address[1]}/{PREFIX}"
        Thread(target=link.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield link
        finally:
            link.is_up = False
            link.shutdown()


class MemoryReplica:
    """A `Replica` that accepts every change."""

    embedding_id, model_id = "base", "model"

    def __init__(self, changes=()):
        self.changes = {change.id: change.content for change in changes}
        self.held_back, self.refused, self._authored = {}, {}, []

    def add_change(self, change):
        """Thread-safe, like a write by another process."""
        self._authored.append(change)

    def refresh(self):
        while self._authored:
            change = self._authored.pop()
            self.apply_changes({change.id: change.content})

    def apply_changes(self, contents):
        self.changes = self.changes | contents
