"""Identification of the local account behind a loopback TCP connection, from Linux's socket tables."""

import ipaddress
import struct
from pathlib import Path

Address = tuple[str, int]  # host and port

_SOCKET_TABLES = (Path("/proc/net/tcp"), Path("/proc/net/tcp6"))
_TCP_ESTABLISHED = "01"


def find_peer_uid(client: Address, server: Address) -> int | None:
    """Return the uid that owns the `client` end of a connection to `server`, or None if it cannot be determined."""
    expected = [(ipaddress.ip_address(host), port) for host, port in (client, server)]
    client_port_suffix = f":{client[1]:04X}"
    for table in filter(Path.exists, _SOCKET_TABLES):
        for line in table.read_text().splitlines()[1:]:
            _, local, remote, state, _, _, _, uid, *_ = line.split()
            # The kernel lists a closed socket under uid 0, so only an established one identifies its owner.
            is_candidate = state == _TCP_ESTABLISHED and local.endswith(client_port_suffix)
            if is_candidate and [_parse_address(local), _parse_address(remote)] == expected:
                return int(uid)
    return None


def _parse_address(text: str) -> tuple[ipaddress.IPv4Address | ipaddress.IPv6Address, int]:
    """Parse HOST:PORT in hexadecimal, where HOST consists of 32-bit words in native byte order."""
    host, port = text.split(":")
    packed = b"".join(struct.pack("=I", int(host[start : start + 8], 16)) for start in range(0, len(host), 8))
    address = ipaddress.ip_address(packed)
    return getattr(address, "ipv4_mapped", None) or address, int(port, 16)
