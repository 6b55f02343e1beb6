"""The HTTP server's listening socket and its access tokens."""

import ipaddress
import os
import secrets
import socket
from dataclasses import dataclass, field

from rtiod_runtime.errors import RtiodError

# Environment variables, because every user of the machine can read a command line.
TOKEN_VARIABLE, WRITE_TOKEN_VARIABLE = "RTIOD_TOKEN", "RTIOD_WRITE_TOKEN"
_MIN_TOKEN_LENGTH = 16


@dataclass(frozen=True)
class Listener:
    socket: socket.socket
    read_token: str | None = field(repr=False)
    write_token: str | None = field(repr=False)  # also grants reading
    read_only: bool
    requires_token: bool  # False: loopback only, anyone reads, and `write_token` is generated for this run

    @classmethod
    def open(cls, host: str, port: int, *, read_only: bool = False) -> "Listener":
        """Bind immediately, so that a port conflict is reported before the model loads. Port 0 selects a free port."""
        read_token, write_token = _read_token(TOKEN_VARIABLE), _read_token(WRITE_TOKEN_VARIABLE)
        if read_token and read_token == write_token:
            raise RtiodError(f"{TOKEN_VARIABLE} equals {WRITE_TOKEN_VARIABLE}, so readers could write; change one")
        requires_token = bool(read_token or write_token)
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            if not requires_token and not ipaddress.ip_address(address[0]).is_loopback:
                cause = f"listening on {host} exposes the cameras to other machines, so it needs a token"
                raise RtiodError(f"{cause}; {_describe_token_setup(TOKEN_VARIABLE)}")
            server_socket = socket.create_server(address, family=family)
        except OSError as error:
            raise RtiodError(f"cannot listen on {host} port {port} ({error.strerror}); choose another") from None
        # Accepted connections inherit this option. Without it, each small response waits 40 ms for a delayed ACK.
        server_socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        write_token = write_token if requires_token else secrets.token_urlsafe(24)
        return cls(server_socket, read_token, write_token, read_only, requires_token)

    @property
    def url(self) -> str:
        host, port = self.socket.getsockname()[:2]
        return f"http://[{host}]:{port}/" if ":" in host else f"http://{host}:{port}/"

    @property
    def write_url(self) -> str | None:
        """The page's URL with the generated write token in its fragment, which a browser never sends."""
        return None if self.requires_token or self.read_only else f"{self.url}#token={self.write_token}"

    @property
    def read_only_reason(self) -> str | None:
        """None if some client can write."""
        if self.read_only:
            return "serve was started with --read-only"
        if not self.write_token:
            return f"{TOKEN_VARIABLE} only grants reading; start serve with {WRITE_TOKEN_VARIABLE} too"
        return None


def _read_token(variable: str) -> str | None:
    token = os.environ.get(variable)
    if token and len(token) < _MIN_TOKEN_LENGTH:
        raise RtiodError(f"the token is too short; {_describe_token_setup(variable)}")
    return token or None


def _describe_token_setup(variable: str) -> str:
    return f"set {variable} to at least {_MIN_TOKEN_LENGTH} characters, such as the output of `openssl rand -hex 16`"
