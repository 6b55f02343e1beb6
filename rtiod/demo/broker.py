"""A minimal in-process MQTT 5 broker on loopback, so that the demo needs none installed. Not for real fleets.

It keeps retained messages in memory, delivers with QoS 0, and has no accounts, sessions or wills.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from io import BufferedIOBase, BytesIO
from socketserver import StreamRequestHandler, ThreadingTCPServer
from threading import Lock, Thread

from paho.mqtt import client as paho
from paho.mqtt.properties import VariableByteIntegers

_NO_PROPERTIES = b"\0"
_RETAIN_FLAG, _QOS_FLAGS = 0b0001, 0b0110


class _Broker(ThreadingTCPServer):
    daemon_threads = True

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), _Session)
        self.lock = Lock()  # held while one packet is handled
        self.retained: dict[str, bytes] = {}
        self.topic_filters: dict[_Session, set[str]] = {}


class _Session(StreamRequestHandler):
    server: _Broker
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(OSError, IndexError):  # the connection ended
            while (first_byte := self.rfile.read(1)[0]) != paho.DISCONNECT:
                body = BytesIO(self.rfile.read(_read_variable_integer(self.rfile)))
                with self.server.lock:
                    self._handle_packet(first_byte & 0xF0, first_byte & 0x0F, body)
        with self.server.lock:
            self.server.topic_filters.pop(self, None)

    def send_message(self, topic: str, payload: bytes, flags: int = 0) -> None:
        encoded = topic.encode()
        self._send_packet(paho.PUBLISH | flags, len(encoded).to_bytes(2, "big") + encoded + _NO_PROPERTIES + payload)

    def _handle_packet(self, packet_type: int, flags: int, body: BytesIO) -> None:
        if packet_type == paho.CONNECT:
            self._send_packet(paho.CONNACK, b"\0\0" + _NO_PROPERTIES)
        elif packet_type == paho.PINGREQ:
            self._send_packet(paho.PINGRESP, b"")
        elif packet_type == paho.SUBSCRIBE:
            self._handle_subscribe(body)
        elif packet_type == paho.PUBLISH:
            self._handle_publish(flags, body)

    def _handle_subscribe(self, body: BytesIO) -> None:
        packet_id, topic_filters = body.read(2), []
        body.read(_read_variable_integer(body))  # properties
        while topic_filter := _read_string(body):
            topic_filters.append(topic_filter)
            body.read(1)  # options
        self.server.topic_filters.setdefault(self, set()).update(topic_filters)
        self._send_packet(paho.SUBACK, packet_id + _NO_PROPERTIES + bytes(len(topic_filters)))
        for topic, payload in self.server.retained.items():
            if any(paho.topic_matches_sub(each, topic) for each in topic_filters):
                self.send_message(topic, payload, _RETAIN_FLAG)

    def _handle_publish(self, flags: int, body: BytesIO) -> None:
        topic = _read_string(body)
        if flags & _QOS_FLAGS:
            self._send_packet(paho.PUBACK, body.read(2))
        body.read(_read_variable_integer(body))  # properties
        payload = body.read()
        if flags & _RETAIN_FLAG:
            self.server.retained[topic] = payload
        for session, topic_filters in self.server.topic_filters.items():
            if any(paho.topic_matches_sub(each, topic) for each in topic_filters):
                session.send_message(topic, payload)

    def _send_packet(self, first_byte: int, body: bytes) -> None:
        with suppress(OSError):  # the receiver's own thread ends its session
            self.wfile.write(bytes([first_byte]) + VariableByteIntegers.encode(len(body)) + body)


def _read_variable_integer(stream: BufferedIOBase) -> int:
    value = shift = 0
    while (byte := stream.read(1)[0]) & 0x80:
        value, shift = value | (byte & 0x7F) << shift, shift + 7
    return value | byte << shift


def _read_string(stream: BytesIO) -> str:
    return stream.read(int.from_bytes(stream.read(2), "big")).decode(errors="replace")


@contextmanager
def run_broker() -> Iterator[str]:
    """Yield the broker's URL."""
    with _Broker() as broker:
        Thread(target=broker.serve_forever, daemon=True).start()
        try:
            yield f"mqtt://127.0.0.1:{broker.server_address[1]}/demo"
        finally:
            broker.shutdown()
