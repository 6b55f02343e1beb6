"""HTTP requests on behalf of FFmpeg, whose own client forgets `ca_file` for the parts of a playlist."""

import errno
import io
import re
from collections.abc import Iterator
from contextlib import contextmanager
from http.client import HTTPException, HTTPResponse
from http.cookiejar import CookieJar
from typing import BinaryIO
from urllib.parse import urljoin
from urllib.request import (
    HTTPBasicAuthHandler,
    HTTPCookieProcessor,
    HTTPPasswordMgrWithDefaultRealm,
    Request,
    build_opener,
)

from yarl import URL

HTTP_SCHEMES = ("http", "https")
_MAX_PART_BYTES = 1 << 30
_PLAYLIST_URI = re.compile(r'^[^#\s][^\r\n]*|(?<=URI=")[^"\r\n]+', re.MULTILINE)


class HttpClient:
    """Follows redirects and keeps cookies. The password in `address` is sent only to that address's own server."""

    def __init__(self, address: URL, timeout: float) -> None:
        self._timeout, self._cookies, self._passwords = timeout, CookieJar(), HTTPPasswordMgrWithDefaultRealm()
        if address.scheme in HTTP_SCHEMES:
            self._passwords.add_password(None, str(address.origin()), address.user or "", address.password or "")

    @contextmanager
    def open_url(self, url: URL, headers: dict[str, str] | None = None) -> Iterator[HTTPResponse]:
        """GET `url`. Raises OSError, whose `strerror` contains no address."""
        if url.scheme not in HTTP_SCHEMES:
            raise OSError(errno.EPROTONOSUPPORT, "it is encrypted, or names a part that is not on a web server")
        opener = build_opener(HTTPBasicAuthHandler(self._passwords), HTTPCookieProcessor(self._cookies))
        request = Request(str(url.with_user(None)), headers=headers or {})
        try:
            with opener.open(request, timeout=self._timeout) as response:
                yield response
        except (OSError, HTTPException, ValueError) as error:  # ValueError: a challenge other than Basic
            cause = getattr(error, "reason", None) or getattr(error, "strerror", None) or type(error).__name__
            raise OSError(errno.ECONNABORTED, str(cause)) from None

    def open_playlist_part(self, address: str, _flags: int, options: dict[str, str]) -> BinaryIO:
        """PyAV's `io_open` callback: return a playlist or a segment."""
        headers = {}
        if "end_offset" in options:
            headers["Range"] = f"bytes={options['offset']}-{int(options['end_offset']) - 1}"
        with self.open_url(URL(address, encoded=True), headers) as response:
            content = response.read(_MAX_PART_BYTES)
        if content.startswith(b"#EXTM3U"):
            # FFmpeg does not see the redirect, and would resolve relative URIs against `address`.
            playlist = content.decode(errors="replace")
            content = _PLAYLIST_URI.sub(lambda uri: urljoin(response.url, uri[0]), playlist).encode()
        return io.BytesIO(content)
