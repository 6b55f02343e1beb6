"""Parsing helpers whose errors name the file."""

import json
from collections.abc import Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.validation import wrap_validation_errors


def parse_json(text: str, location: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=lambda pairs: reject_duplicate_keys(pairs, location))
    except (ValueError, RecursionError) as error:
        raise RtiodError(f"{location} is not JSON ({error}); correct it or export it again") from None


def reject_duplicate_keys(pairs: Sequence[tuple[Any, Any]], location: str) -> dict[Any, Any]:
    """Return `pairs` as a dict. JSON and YAML parsers keep a repeated key's last value, which would drop labels."""
    mapping = dict(pairs)
    for key, value in pairs if len(mapping) < len(pairs) else ():
        if value is not mapping[key] and value != mapping[key]:
            raise RtiodError(f'{location} repeats the key "{key}" in one object; keep one, or make two objects of it')
    return mapping


def wrap_parse_errors(path: Path | str, format_name: str) -> AbstractContextManager[None]:
    return wrap_validation_errors(f"{path} is not {format_name}", "correct it or export it again")


def read_text_head(path: Path, size: int) -> bytes:
    """Return the first `size` bytes, without a byte-order mark or leading whitespace."""
    try:
        with path.open("rb") as file:
            return file.read(size).removeprefix(b"\xef\xbb\xbf").lstrip()
    except OSError as error:
        raise RtiodError(f"{path} cannot be read ({error.strerror}); check the path") from None
