"""HMAC-SHA256 signatures under the fleet's shared key."""

import hmac
import os
import re

from rtiod_runtime.errors import RtiodError

KEY_VARIABLE = "RTIOD_FLEET_KEY"
SIGNATURE_BYTES = 32


def read_fleet_key() -> bytes:
    text = os.environ.get(KEY_VARIABLE, "").strip()
    if not re.fullmatch("[0-9a-fA-F]{64}", text):
        cause = "is not 64 hexadecimal digits" if text else "is not set"
        raise RtiodError(f"{KEY_VARIABLE} {cause}; give every vehicle the same output of `openssl rand -hex 32`")
    return bytes.fromhex(text)


def sign_message(key: bytes, topic: str, content: bytes) -> bytes:
    """Return the signature followed by `content`. It covers `topic`, so a message is invalid on any other."""
    return hmac.digest(key, b"%s\0%s" % (topic.encode(), content), "sha256") + content


def verify_message(key: bytes, topic: str, payload: bytes) -> bytes | None:
    """Return the content of a signed `payload`, or None if its signature is invalid."""
    content = payload[SIGNATURE_BYTES:]
    signature = sign_message(key, topic, content)[:SIGNATURE_BYTES]
    return content if hmac.compare_digest(signature, payload[:SIGNATURE_BYTES]) else None
