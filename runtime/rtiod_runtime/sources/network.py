"""Network sources: cameras, live playlists, and video files on a web server."""

import errno
import ssl
import time
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Event

import av
from av.container import InputContainer
from yarl import URL

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.sources import Capture
from rtiod_runtime.sources.cameras import STALL_SECONDS, Camera
from rtiod_runtime.sources.decoding import VideoDecoder, describe_av_error, open_container
from rtiod_runtime.sources.http_client import HTTP_SCHEMES, HttpClient
from rtiod_runtime.sources.videos import VideoFile
from rtiod_runtime.utils.cpu import count_usable_cores

SCHEMES = ("rtsp", "rtsps", "http", "https", "rtmp", "rtmps", "udp", "tcp", "srt")
_MAX_DECODING_THREADS = 4  # each adds one frame of latency
_PLAYLIST_FORMATS = {".m3u8": "hls", ".mpd": "dash"}
_LONG_TIMEOUT_SECONDS = 30  # for files, and for playlists, which are silent for the length of a segment
_IMAGE_FORMAT_SUFFIXES = ("image2", "mjpeg", "mpjpeg", "_pipe")  # of FFmpeg's names for image sequences
_UNDERRUN_SECONDS = 0.25
_DISCONTINUITY_SECONDS = 2.0
_CATCH_UP_FRACTION = 0.8  # of a frame's interval, while the stream is behind


class NetworkStream(Camera):
    def __init__(self, address: URL, name: str) -> None:
        super().__init__(name)
        self._address, self._client = address, HttpClient(address, _LONG_TIMEOUT_SECONDS)
        self._playlist_format = _PLAYLIST_FORMATS.get(address.suffix.lower())
        self._uses_own_client = bool(self._playlist_format) and address.scheme == "https"
        self._was_live = False

    def connect(self, stop: Event) -> Iterator[Capture]:
        self._failure, needs_download = "", False
        try:
            timeout = _LONG_TIMEOUT_SECONDS if self._playlist_format else STALL_SECONDS
            with self._open_container(timeout) as container:
                if container.format.name in _PLAYLIST_FORMATS.values():
                    self._playlist_format = container.format.name
                self._is_finished = self._address.scheme in HTTP_SCHEMES and _is_finite(container)
                if not self._is_finished:
                    yield from self._read_live_captures(container, stop)
                elif not self._playlist_format:
                    # An MP4 with its index at the end gives no frame unless the server can seek.
                    needs_download = not next(VideoDecoder(container, thread_count=1).decode_frames(), None)
        except av.ProtocolNotFoundError:
            raise RtiodError(f"PyAV's FFmpeg cannot read {self.name}; give it as a GStreamer pipeline") from None
        except (av.FFmpegError, OSError) as error:
            if not self._uses_own_client and self._is_https_playlist():
                self._playlist_format, self._uses_own_client = "hls", True
                yield from self.connect(stop)
                return
            is_tls = self._address.scheme in ("https", "rtsps", "rtmps") and error.errno == errno.EIO
            self._failure = describe_av_error(error) + (", as when its certificate is not trusted" if is_tls else "")
        # A broadcast that has ended must not be replayed from its start.
        if self._is_finished and not self._was_live:
            self.live = False
            yield from self._read_file_captures(needs_download, stop)

    def _read_live_captures(self, container: InputContainer, stop: Event) -> Iterator[Capture]:
        decoder, pacer = VideoDecoder(container, min(count_usable_cores(), _MAX_DECODING_THREADS)), _PlaylistPacer()
        self.fps = decoder.fps
        for frame, position in decoder.decode_frames():
            self._was_live = bool(self._playlist_format)
            pixels = decoder.convert_frame(frame)
            if self._playlist_format and stop.wait(pacer.compute_delay(position)):
                return
            yield Capture(self.name, pixels)
        self._failure = decoder.damage.read_error or ""
        if self._was_live and not self._failure:  # distinguish the end of a broadcast from a stall
            with self._open_container(_LONG_TIMEOUT_SECONDS) as reopened:
                self._is_finished = _is_finite(reopened)

    def _read_file_captures(self, needs_download: bool, stop: Event) -> Iterator[Capture]:
        with TemporaryDirectory(prefix="rtiod-") as directory:
            opener = partial(self._open_container, _LONG_TIMEOUT_SECONDS, reconnect="1", reconnect_delay_max="4")
            if needs_download:
                self._download(path := Path(directory, "video"), stop)
                opener = partial(open_container, f"file:{path}")
            if not stop.is_set():
                video = VideoFile(self.name, opener, is_remote=True)
                self.fps = video.fps
                yield from video.read_captures(stop)

    def _open_container(self, timeout: float, **options: str) -> InputContainer:
        if self._uses_own_client:
            options = {"http_persistent": "0", "http_multiple": "0"}
            opener = self._client.open_playlist_part
            return open_container(str(self._address), timeout, opener, self._playlist_format, **options)
        # PyAV's FFmpeg knows only Red Hat's certificate path.
        if ca_file := ssl.get_default_verify_paths().cafile:
            options["ca_file"] = ca_file
        return open_container(str(self._address), timeout, None, None, rtsp_flags="prefer_tcp", **options)

    def _is_https_playlist(self) -> bool:
        """Whether the address gives an HLS playlist over HTTPS, through a redirect or without the usual suffix."""
        with suppress(OSError), HttpClient(self._address, STALL_SECONDS).open_url(self._address) as response:
            return response.url.startswith("https:") and response.read(7) == b"#EXTM3U"
        return False

    def _download(self, path: Path, stop: Event) -> None:
        try:
            with self._client.open_url(self._address) as response, path.open("wb") as file:
                while not stop.is_set() and file.write(response.read(1 << 20)):
                    pass
        except OSError as error:
            raise RtiodError(f"{self.name} cannot be downloaded ({error.strerror}); copy it to disk first") from None


def _is_finite(container: InputContainer) -> bool:
    if container.format.name in _PLAYLIST_FORMATS.values():
        return bool(container.duration)
    is_camera = container.format.name.endswith(_IMAGE_FORMAT_SUFFIXES)
    return not is_camera and ((container.size or 0) > 0 or container.streams.video[0].frames > 0)


class _PlaylistPacer:
    """Spreads frames that arrive a segment at a time over their own duration, as a player does."""

    def __init__(self) -> None:
        self._offset: float | None = None  # monotonic due time minus position
        self._last_position = self._last_due_time = 0.0

    def compute_delay(self, position: float) -> float:
        """Return the seconds to wait before yielding the frame at `position`."""
        now, step = time.monotonic(), position - self._last_position
        # An underrun adds its length to the buffering, so that it does not recur at each segment.
        if self._offset is None or step > _DISCONTINUITY_SECONDS or now - position - self._offset > _UNDERRUN_SECONDS:
            self._offset, step = now - position, 0
        due_time = max(now, position + self._offset, self._last_due_time + _CATCH_UP_FRACTION * step)
        self._last_position, self._last_due_time = position, due_time
        return due_time - now
