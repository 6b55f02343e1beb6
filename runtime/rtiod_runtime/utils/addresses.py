"""Network addresses, which may contain passwords. Only the result of `redact_address` may be displayed."""

import os
import re

from yarl import URL

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.redaction import redact_address

_PIPELINE = re.compile(r"\s*(\w+)(\s[^!]*)?!")


def resolve_environment_reference(text: str) -> str:
    """Replace `env:NAME` with that variable's value, which other users cannot see in the process list."""
    if not (variable := re.fullmatch(r"env:(\w+)", text)):
        return text
    if not (value := os.environ.get(variable[1], "").strip()):
        raise RtiodError(f"the environment variable {variable[1]} is empty or not set; put the address in it")
    return value


def parse_address(text: str) -> URL:
    try:
        url = URL(text, encoded=True)
        if url.raw_host is not None or url.port is not None or url.scheme == "udp":
            return url
    except ValueError:
        pass
    remedy = "check its host and port, and write / ? # in a password as %2F %3F %23"
    raise RtiodError(f"{redact_address(text)} is not a valid address; {remedy}")


def get_pipeline_name(text: str) -> str | None:
    """Name a GStreamer pipeline by its first element, since any property may be a password; else return None."""
    element = _PIPELINE.match(text)
    return element and f"{element[1]} pipeline"


def may_contain_secret(text: str) -> bool:
    """Whether a command-line argument is an address or a pipeline with a part that must not be shown."""
    if os.path.lexists(text):
        return False
    if "://" in text:
        return redact_address(text) != text
    return bool(re.search(r"^[^/\s]+:.*@", text) or (get_pipeline_name(text) and "=" in text))
