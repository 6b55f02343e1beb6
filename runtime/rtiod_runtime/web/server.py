"""Runs the HTTP server in a thread beside the pipeline."""

import asyncio
import os
import stat
import time
from collections.abc import Iterator
from contextlib import contextmanager
from threading import Thread

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from rtiod_runtime.utils.progress import print_message
from rtiod_runtime.web.app import create_app
from rtiod_runtime.web.authentication import AuthenticationMiddleware
from rtiod_runtime.web.context import ServerContext
from rtiod_runtime.web.listener import Listener

# Together these stay well below the usual limit of 1,024 file descriptors, which the pipeline shares.
MAX_CONNECTIONS = 256
_ACCEPT_BACKLOG = 128
_STDERR_DESCRIPTOR = 2


class _EvictingProtocol(H11Protocol):
    """At the connection limit, close an existing connection. uvicorn's own limit would refuse the new one with 503."""

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        connections = [peer for peer in self.connections if isinstance(peer, _EvictingProtocol)]
        connections = [peer for peer in connections if not peer.transport.is_closing()]
        if len(connections) >= MAX_CONNECTIONS:
            min(connections, key=_EvictingProtocol.get_retention_priority).transport.abort()
        self._connection_time = time.monotonic()
        super().connection_made(transport)

    def get_retention_priority(self) -> tuple[bool, bool, float]:
        """Order connections as idle, awaiting a response, then receiving one; within each group, oldest first."""
        is_active = self.cycle is not None and not self.cycle.response_complete
        return is_active, is_active and self.cycle.response_started, self._connection_time


@contextmanager
def run_web_server(context: ServerContext) -> Iterator[None]:
    """Serve until the block exits."""
    config = uvicorn.Config(
        AuthenticationMiddleware(create_app(context), context.listener),
        interface="asgi3",
        http=_EvictingProtocol,
        lifespan="off",
        ws="none",
        log_level="critical",
        proxy_headers=False,
        backlog=_ACCEPT_BACKLOG,
        timeout_graceful_shutdown=1,
    )
    server = uvicorn.Server(config)
    print_urls(context.listener)
    (thread := Thread(target=server.run, args=([context.listener.socket],), daemon=True)).start()
    try:
        yield
    finally:
        context.shutdown.set()
        server.should_exit = True
        thread.join()


def print_urls(listener: Listener) -> None:
    """Print the page's URL, and its write link unless standard error is a world-readable file."""
    print_message(f"The page and the API are at {listener.url}")
    mode = os.fstat(_STDERR_DESCRIPTOR).st_mode
    if listener.write_url and not (stat.S_ISREG(mode) and mode & stat.S_IROTH):
        print_message(f"To teach from another account, open {listener.write_url}")
