"""A self-reconnecting MQTT 5 connection that reports the outcome of every publish."""

import uuid
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from threading import Event, Lock, Thread
from typing import Any
from urllib.parse import unquote

from paho.mqtt import client as paho
from paho.mqtt.enums import CallbackAPIVersion, MQTTErrorCode
from paho.mqtt.packettypes import PacketTypes
from paho.mqtt.properties import Properties
from paho.mqtt.reasoncodes import ReasonCode

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.redaction import redact_address
from rtiod_runtime.utils.addresses import parse_address, resolve_environment_reference
from rtiod_runtime.utils.progress import console

_DEFAULT_PORTS = {"mqtt": 1883, "mqtts": 8883}
_KEEPALIVE_SECONDS = 15
_RECONNECT_SECONDS = 1.0
_MAX_PACKET_BYTES = 268_435_455  # the protocol's limit
_PUBLISH_OVERHEAD_BYTES = 10  # fixed header, topic length, packet identifier and property length


class MessageRejectedError(RtiodError):
    """The broker refused one message."""


class MessageTooLargeError(MessageRejectedError):
    """The message exceeds the broker's size limit, so a retry cannot succeed."""


class MqttConnection:
    """Network I/O and all callbacks run on one background thread. Topics are relative to the URL's path, `prefix`.

    address: mqtt[s]://user:password@host:port/prefix, or env:NAME.
    option: the command-line option that error messages name.
    will: (topic, payload), retained by the broker if the connection is lost.
    subscriptions: topic filters, subscribed with QoS 1 on every connection.
    session_seconds: how long the broker queues messages after a lost connection; see `is_resumed`.
    on_connect: called on every connection, before `on_message` is.
    on_message: called with (topic, payload).
    """

    def __init__(
        self,
        address: str,
        option: str,
        *,
        will: tuple[str, bytes] | None = None,
        subscriptions: Sequence[str] = (),
        session_seconds: int = 0,
        on_connect: Callable[[], object] = lambda: None,
        on_message: Callable[[str, bytes], object] = lambda *_: None,
    ) -> None:
        text = resolve_environment_reference(address)
        self.name = redact_address(text)
        if text.partition("://")[0] not in _DEFAULT_PORTS or not (url := parse_address(text)).host:
            raise RtiodError(f"{option} was given {self.name}; write it as mqtt://host, or mqtts://host for TLS")
        self.prefix = unquote(url.raw_path).strip("/") or "rtiod"
        if url.raw_query_string or "#" in text or set(self.prefix) & set("+#@"):
            remedy = "write / ? # in a password as %2F %3F %23, and use no + # @ in the topic"
            raise RtiodError(f"{option} {self.name} is not a broker and a topic; {remedy}")
        self.error: str | None = None  # why the last connection failed or ended; None while connected
        self.is_resumed = False  # whether the broker kept the previous connection's session
        self._client_id, self._session_seconds = f"rtiod-{uuid.uuid4().hex[:16]}", session_seconds
        self._url, self._will, self._subscriptions = url, will, subscriptions
        self._on_connect, self._on_message = on_connect, on_message
        self._protocol = paho.MQTTv5
        self._omit_will = False
        self._max_packet_bytes = _MAX_PACKET_BYTES
        self._client: paho.Client | None = None  # set while connected
        self._pending: dict[int, tuple[str, Future[None]]] = {}  # (topic, future) by packet identifier, oldest first
        self._acknowledgements: deque[tuple[int, ReasonCode]] = deque()
        self._lock, self._closed = Lock(), Event()
        self._thread = Thread(target=self._run, name="mqtt", daemon=True)

    @property
    def is_connected(self) -> bool:
        return self._client is not None

    def start(self) -> None:
        self._thread.start()

    def publish(self, topic: str, payload: bytes, retain: bool = False) -> Future[None]:
        """Send with QoS 1, without blocking. Nothing is resent: the caller owns retries.

        The future raises MessageRejectedError, or ConnectionError if the connection is down or is lost first.
        """
        future: Future[None] = Future()
        topic = f"{self.prefix}/{topic}"
        size = len(payload) + len(topic.encode()) + _PUBLISH_OVERHEAD_BYTES
        with self._lock:
            if not self._client:
                future.set_exception(ConnectionError(f"{self.name} is not connected"))
            elif size > self._max_packet_bytes:
                limit = f"limit of {self._max_packet_bytes} bytes"
                future.set_exception(MessageTooLargeError(f"a message on {topic} exceeds the broker's {limit}"))
            else:
                self._pending[self._client.publish(topic, payload, qos=1, retain=retain).mid] = topic, future
        return future

    def subscribe(self, topics: Sequence[str]) -> None:
        """Subscribe with QoS 1 for the current session only. Does nothing while disconnected."""
        with self._lock:
            if self._client:
                self._client.subscribe([(f"{self.prefix}/{topic}", 1) for topic in topics])

    def close(self) -> None:
        """Disconnect cleanly, which discards the will and the session. Wait for outstanding futures first."""
        self._closed.set()
        with self._lock:
            if self._client:
                _disconnect(self._client)
        if self._thread.is_alive():
            self._thread.join(timeout=2)  # a frozen broker never drains the socket

    def _run(self) -> None:
        while not self._closed.is_set():
            # A new client each time, so that paho never resends the message that ended the last connection.
            client = self._create_client()
            options: dict[str, Any] = {}
            if self._session_seconds and self._protocol == paho.MQTTv5:
                properties = _build_expiry_property(PacketTypes.CONNECT, self._session_seconds)
                options = {"clean_start": False, "properties": properties}
            try:
                port = self._url.port or _DEFAULT_PORTS[self._url.scheme]
                client.connect(str(self._url.host), port, _KEEPALIVE_SECONDS, **options)
            except (OSError, UnicodeError) as error:
                self._set_error(f"cannot be reached ({error})")
            else:
                self._run_network_loop(client)
            self._closed.wait(_RECONNECT_SECONDS)

    def _run_network_loop(self, client: paho.Client) -> None:
        status = MQTTErrorCode.MQTT_ERR_SUCCESS
        while status == MQTTErrorCode.MQTT_ERR_SUCCESS:
            if self._closed.is_set() and not self._client:
                _disconnect(client)
            try:
                status = client.loop(timeout=0.5)
            except ValueError:  # paho 2.1's response to a reason code that it cannot parse
                status = MQTTErrorCode.MQTT_ERR_PROTOCOL
            while self._acknowledgements:
                identifier, reason = self._acknowledgements.popleft()
                error_type = MessageRejectedError if reason.is_failure else None
                self._resolve(identifier, error_type, f"was rejected ({reason})")
        with self._lock:
            was_connected, self._client = self.is_connected, None
        if status == MQTTErrorCode.MQTT_ERR_PROTOCOL and self._pending:
            # Mosquitto's message_size_limit puts "Packet too large" in a PUBACK, where the protocol does not allow it.
            self._resolve(next(iter(self._pending)), MessageTooLargeError, "exceeds the broker's size limit")
        for identifier in list(self._pending):
            self._resolve(identifier, ConnectionError, "was not acknowledged before the connection ended")
        if not self._closed.is_set() and (was_connected or not self.error):
            self._set_error("closed the connection")

    def _create_client(self) -> paho.Client:
        client = paho.Client(
            CallbackAPIVersion.VERSION2, self._client_id, protocol=self._protocol, reconnect_on_failure=False
        )
        if self._url.user is not None:
            client.username_pw_set(self._url.user, self._url.password)
        if self._url.scheme == "mqtts":
            client.tls_set()
        if self._will and not self._omit_will:
            client.will_set(f"{self.prefix}/{self._will[0]}", self._will[1], qos=1, retain=True)
        client.on_connect, client.on_subscribe = self._handle_connack, self._handle_suback
        client.on_publish, client.on_message = self._handle_puback, self._handle_message
        # With this callback set, paho leaves all socket writes to the network thread.
        client.on_socket_register_write = lambda *_: None
        return client

    def _handle_connack(
        self, client: paho.Client, _data: Any, flags: Any, reason: ReasonCode, properties: Properties | None
    ) -> None:
        if reason == "Unsupported protocol version" and self._protocol == paho.MQTTv5:
            self._protocol = paho.MQTTv311
            console.print(f"{self.name} lacks MQTT 5; using 3.1.1, which cannot report a denied topic.")
        elif reason.is_failure:
            self._set_error(f"refuses the connection ({reason})")
            # A denied will topic has the same reason code as a wrong password, so the attempts alternate.
            self._omit_will = reason == "Not authorized" and not self._omit_will
        else:
            self._max_packet_bytes = getattr(properties, "MaximumPacketSize", _MAX_PACKET_BYTES)
            self.is_resumed = flags.session_present
            if self._subscriptions:
                client.subscribe([(f"{self.prefix}/{topic}", 1) for topic in self._subscriptions])
            if self.is_resumed or not self._subscriptions:  # a session's queued messages precede the SUBACK
                self._set_connected(client)

    def _handle_suback(self, client: paho.Client, _data: Any, _id: int, reasons: list[ReasonCode], _: Any) -> None:
        if any(reason.is_failure for reason in reasons):
            self._set_error(f"denies a subscription under {self.prefix}/")
            _disconnect(client)
        elif not self.is_connected:
            self._set_connected(client)

    def _handle_puback(self, _client: paho.Client, _data: Any, identifier: int, reason: ReasonCode, _: Any) -> None:
        # paho holds a mutex that `publish` needs, so taking `_lock` here would deadlock.
        self._acknowledgements.append((identifier, reason))

    def _handle_message(self, _client: paho.Client, _data: Any, message: paho.MQTTMessage) -> None:
        self._on_message(message.topic.removeprefix(f"{self.prefix}/"), bytes(message.payload))

    def _resolve(self, identifier: int, error_type: type[Exception] | None, cause: str) -> None:
        with self._lock:
            topic, future = self._pending.pop(identifier)
        if error_type:
            future.set_exception(error_type(f"a message on {topic} {cause}"))
        else:
            future.set_result(None)

    def _set_connected(self, client: paho.Client) -> None:
        self._client, self.error = client, None
        console.print(f"{self.name} is connected.")
        if self._will and self._omit_will:
            topic = f"{self.prefix}/{self._will[0]}"
            console.print(f"{self.name} accepted the connection only without a will; allow writing to {topic}.")
        self._omit_will = False
        self._on_connect()

    def _set_error(self, error: str) -> None:
        if self.error != error:
            self.error = error
            console.print(f"{self.name} {error}; retrying.")


def _build_expiry_property(packet_type: int, session_seconds: int) -> Properties:
    properties = Properties(packet_type)
    properties.SessionExpiryInterval = session_seconds
    return properties


def _disconnect(client: paho.Client) -> None:
    client.disconnect(properties=_build_expiry_property(PacketTypes.DISCONNECT, 0))
