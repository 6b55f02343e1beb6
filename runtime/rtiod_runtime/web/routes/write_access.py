"""A router that checks authorisation, request rate and body size before it reads a request's body."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Coroutine
from time import monotonic
from typing import Any

from fastapi import APIRouter, HTTPException, Request, Response
from fastapi.routing import APIRoute

from rtiod_runtime.web.authentication import has_write_access
from rtiod_runtime.web.listener import WRITE_TOKEN_VARIABLE, Listener
from rtiod_runtime.web.uploads import buffer_request

MAX_JSON_BYTES = 256 << 10
_MAX_CONCURRENT_REQUESTS = 2  # leaves CPU time for the pipeline


def create_write_router(listener: Listener, requests_per_minute: int) -> APIRouter:
    """Return a router whose routes need write access and share one rate limit."""
    request_times: deque[float] = deque(maxlen=requests_per_minute)
    semaphore = asyncio.Semaphore(_MAX_CONCURRENT_REQUESTS)

    def check_rate_limit() -> None:
        if len(request_times) == requests_per_minute and (delay := math.ceil(request_times[0] + 60 - monotonic())) > 0:
            detail = f"over {requests_per_minute} such requests in a minute; try again in {delay} seconds"
            raise HTTPException(429, detail, {"Retry-After": str(delay)})
        request_times.append(monotonic())

    # A FastAPI dependency would run only after the whole body has been read.
    class WriteRoute(APIRoute):
        def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
            handle_request = super().get_route_handler()

            async def handle_checked_request(request: Request) -> Response:
                if not has_write_access(listener, request):
                    raise HTTPException(403, _describe_denial(listener))
                check_rate_limit()
                if self.body_field:
                    request = await buffer_request(request, MAX_JSON_BYTES)
                async with semaphore:
                    return await handle_request(request)

            return handle_checked_request

    return APIRouter(route_class=WriteRoute, tags=["teaching"])


def _describe_denial(listener: Listener) -> str:
    if listener.read_only_reason:
        return f"teaching is off: {listener.read_only_reason}"
    if listener.requires_token:
        return f"this token only grants reading; send {WRITE_TOKEN_VARIABLE}"
    return "only the account that runs the server may teach; use the link or the token that the server printed"
