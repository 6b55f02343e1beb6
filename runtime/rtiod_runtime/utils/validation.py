"""Converts pydantic's errors to RtiodError, for the arguments of the public Python API and for parsed files."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from inspect import signature
from typing import ParamSpec, TypeVar

from pydantic import ConfigDict, ValidationError, validate_call

from rtiod_runtime.errors import RtiodError, describe_os_error, describe_validation_error

_Parameters = ParamSpec("_Parameters")
_Result = TypeVar("_Result")


def validate_api_call(function: Callable[_Parameters, _Result]) -> Callable[_Parameters, _Result]:
    """Check arguments against the annotations of `function`. A mismatch or an `OSError` raises `RtiodError`."""
    validated = validate_call(config=ConfigDict(arbitrary_types_allowed=True))(function)
    names = list(signature(function).parameters)

    @wraps(function)
    def call(*args: _Parameters.args, **kwargs: _Parameters.kwargs) -> _Result:
        try:
            return validated(*args, **kwargs)
        except ValidationError as error:
            if not error.title.endswith(function.__name__):
                raise
            problem = error.errors()[0]
            key = problem["loc"][0]
            name = names[key] if isinstance(key, int) and key < len(names) else key
            raise RtiodError(f"invalid argument {name}={problem['input']!r:.80}: {problem['msg']}") from None
        except OSError as error:
            raise RtiodError(describe_os_error(error)) from error

    return call


@contextmanager
def wrap_validation_errors(summary: str, remedy: str) -> Iterator[None]:
    """Convert a schema violation to an RtiodError with the message "`summary` (the violation); `remedy`"."""
    try:
        yield
    except ValidationError as error:
        raise RtiodError(f"{summary} ({describe_validation_error(error)}); {remedy}") from None
