"""Token authentication, write authorisation, and protection against cross-site requests and DNS rebinding."""

import base64
import ipaddress
import os
import secrets
from contextlib import suppress
from dataclasses import dataclass
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rtiod_runtime.web.listener import Listener
from rtiod_runtime.web.peer_credentials import find_peer_uid

_SECURITY_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


@dataclass(frozen=True)
class AuthenticationMiddleware:
    """ASGI middleware that rejects requests without read access, and adds security headers to every response."""

    app: ASGIApp
    listener: Listener

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                for name, value in _SECURITY_HEADERS.items():
                    headers.setdefault(name, value)
            await send(message)

        await (self._build_rejection(scope) or self.app)(scope, receive, send_with_headers)

    def _build_rejection(self, scope: Scope) -> JSONResponse | None:
        headers, listener = Headers(scope=scope), self.listener
        host = headers.get("host", "")
        # DNS rebinding: a site that resolves its own name to 127.0.0.1 would pass the origin check.
        if not listener.requires_token and not _is_loopback_host(host):
            return JSONResponse({"detail": "without a token, use localhost or 127.0.0.1 as the host"}, 403)
        is_navigation = scope["path"] == "/" and headers.get("sec-fetch-dest") == "document"
        is_cross_site = headers.get("sec-fetch-site", "none") not in ("none", "same-origin") and not is_navigation
        if is_cross_site or headers.get("origin", host).rpartition("://")[2] != host:
            return JSONResponse({"detail": "requests from other sites are refused"}, 403)
        is_authenticated = _has_token(headers, listener.read_token) or _has_token(headers, listener.write_token)
        if listener.requires_token and not is_authenticated:
            detail = "send the token as `Authorization: Bearer`, or as the password with any user name"
            # The page has its own token form; a Basic challenge would open a password dialog at every poll.
            scheme = "Bearer" if "x-requested-with" in headers else "Basic"
            challenge = f'{scheme} realm="rtiod", charset="UTF-8"'
            return JSONResponse({"detail": detail}, 401, {"WWW-Authenticate": challenge})
        return None


def has_write_access(listener: Listener, request: Request) -> bool:
    """Return whether `request` has the write token or, with no token configured, comes from this process's uid."""
    if listener.read_only_reason:
        return False
    if _has_token(request.headers, listener.write_token):
        return True
    if listener.requires_token or not request.client:
        return False
    peer_uid = find_peer_uid(request.client, request.scope["server"])
    return peer_uid is not None and peer_uid == os.geteuid()


def _is_loopback_host(host: str) -> bool:
    with suppress(ValueError):
        hostname = urlsplit(f"//{host}").hostname or ""
        return hostname == "localhost" or ipaddress.ip_address(hostname).is_loopback
    return False


def _has_token(headers: Headers, token: str | None) -> bool:
    """Accept Bearer, or Basic with any user name. Unlike a cookie, neither is sent to the machine's other ports."""
    scheme, _, credentials = headers.get("authorization", "").partition(" ")
    offered_token = credentials.encode("latin-1")
    if scheme.lower() == "basic":
        with suppress(ValueError):
            offered_token = base64.b64decode(credentials).partition(b":")[2]
    return token is not None and secrets.compare_digest(offered_token, token.encode())
