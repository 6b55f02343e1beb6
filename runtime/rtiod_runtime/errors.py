"""Errors that the user can correct, and their exit statuses."""

from enum import IntEnum
from typing import TYPE_CHECKING

from rtiod_runtime.redaction import redact_secrets

if TYPE_CHECKING:
    from pydantic import ValidationError


class ExitStatus(IntEnum):
    refused = 1
    rejected = 3
    try_again = 75  # sysexits' EX_TEMPFAIL


class RtiodError(Exception):
    """Its message is one line that names the file, the cause and the remedy."""

    exit_status = ExitStatus.refused

    def __init__(self, message: str) -> None:
        super().__init__(redact_secrets(message))


class BusyError(RtiodError):
    exit_status = ExitStatus.try_again


def describe_validation_error(error: "ValidationError") -> str:
    """Return the location and message of the first schema violation."""
    problem = error.errors()[0]
    location = ".".join(str(part) for part in problem["loc"])
    return f"{location}: {problem['msg']}" if location else problem["msg"]


def describe_os_error(error: OSError) -> str:
    prefix = f"{error.filename}: " if error.filename else ""
    return f"{prefix}{error.strerror or error}; check the path, its permissions and the free space"


def escape_unprintable(text: str) -> str:
    """Replace line breaks, terminal escape codes and other unprintable characters with spaces."""
    return "".join(character if character.isprintable() else " " for character in text)
