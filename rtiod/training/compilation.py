"""Regional compilation with torch.compile. Regions are small, so that models, phases and methods share their code."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, ParamSpec, TypeVar

import torch
from torch import nn

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_MAX_VARIANTS = 64  # of one region: shapes, class counts, and training or evaluation mode
_enabled = ContextVar("compilation_enabled", default=False)


@cache
def _compile_function(function: Callable[..., Any]) -> Callable[..., Any]:
    return torch.compile(function, dynamic=False)


def mark_compilable(function: Callable[_Arguments, _Result]) -> Callable[_Arguments, _Result]:
    """Decorate a function that runs compiled inside `enable_compilation`, and eagerly elsewhere."""

    @wraps(function)
    def dispatch(*arguments: _Arguments.args, **keywords: _Arguments.kwargs) -> _Result:
        is_eager = torch.compiler.is_compiling() or not _enabled.get()
        return (function if is_eager else _compile_function(function))(*arguments, **keywords)

    return dispatch


@contextmanager
def enable_compilation(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Run `modules` and the functions marked as compilable through torch.compile."""
    with ExitStack() as stack:
        stack.enter_context(torch._dynamo.config.patch(cache_size_limit=_MAX_VARIANTS))
        stack.callback(_enabled.reset, _enabled.set(True))
        for module in modules:
            module.forward = partial(_compile_function(type(module).forward), module)
            stack.callback(delattr, module, "forward")
        yield
