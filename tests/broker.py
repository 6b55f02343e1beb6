"""A real Mosquitto broker on loopback, with a password, an access list and a durable subscriber."""

import json
import socket
import subprocess
from contextlib import contextmanager
from threading import Event

from paho.mqtt import client as paho

from support import find_program, wait_until

PASSWORD = "hunter2"
PREFIX = "fleet/7"


class Broker:
    def __init__(self, directory):
        self._directory, self._messages = directory, []
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"mqtt://car:{PASSWORD}%2F@127.0.0.1:{self.port}/{PREFIX}"
        (directory / "users").write_text(f"car:{PASSWORD}/\nreader:{PASSWORD}\n")
        subprocess.run([find_program("mosquitto_passwd"), "-U", directory / "users"], check=True)

    @contextmanager
    def run(self, *settings, writable="#"):
        """Yield the broker's process. `writable` is the topic filter, under PREFIX, that the URL's user may write."""
        directory = self._directory
        (directory / "acl").write_text(f"user reader\ntopic read #\nuser car\ntopic write {PREFIX}/{writable}\n")
        lines = [f"listener {self.port} 127.0.0.1", "user root", "persistence true", *settings]
        lines += [f"password_file {directory}/users", f"acl_file {directory}/acl", f"persistence_location {directory}/"]
        (directory / "mosquitto.conf").write_text("\n".join([*lines, ""]))
        subscribed = Event()
        client = paho.Client(paho.CallbackAPIVersion.VERSION2, "reader", clean_session=False)
        client.username_pw_set("reader", PASSWORD)
        client.on_message = lambda _client, _data, message: self._messages.append(message)
        client.on_subscribe = lambda *_: subscribed.set()
        command = [find_program("mosquitto"), "-c", directory / "mosquitto.conf"]
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as process:
            try:
                wait_until(self._is_listening)
                client.connect("127.0.0.1", self.port)
                client.subscribe("#", qos=1)
                client.loop_start()
                assert subscribed.wait(30)
                yield process
                process.terminate()
                process.wait()
            finally:
                process.kill()
                client.disconnect()
                client.loop_stop()

    def get_messages(self, topic):
        return [json.loads(message.payload) for message in self._messages if message.topic == f"{PREFIX}/{topic}"]

    def _is_listening(self):
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", self.port)) == 0
