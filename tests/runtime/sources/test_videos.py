"""Reading and writing videos. Each frame's brightness encodes its index."""

import os
import shutil
import ssl
import subprocess
import sys
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from itertools import islice
from threading import Event, Thread
from types import SimpleNamespace
from unittest.mock import Mock

import av
import numpy as np
import pytest

from rtiod import RtiodError
from rtiod_runtime.sources import network
from rtiod_runtime.sources.factory import open_sources
from rtiod_runtime.sources.feed import FrameFeed
from rtiod_runtime.sources.files import open_file_source, sample_frames
from rtiod_runtime.sources.videos import VideoFile
from rtiod_runtime.utils.images import write_image
from rtiod_runtime.utils.video_writer import VideoWriter
from support import find_program

FRAME_COUNT = 40


def create_frame(index):
    pixels = np.random.default_rng(index).integers(0, 255, (96, 128, 3), np.uint8)
    pixels[:32] = 20 + 5 * index
    return pixels


def decode_indices(captures):
    return [round((capture.pixels[:16].mean() - 20) / 5) for capture in captures]


def read_captures(path):
    return list(open_file_source(path).read_captures(Event()))


def run_ffmpeg(*arguments):
    subprocess.run([find_program("ffmpeg"), "-v", "error", *map(str, arguments)], check=True)
    return arguments[-1]


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    with VideoWriter(tmp_path_factory.mktemp("clip") / "clip.mp4", 10) as writer:
        for index in range(FRAME_COUNT):
            writer.write(create_frame(index))
    return writer.path


@contextmanager
def run_web_server(directory, tls=None):
    """A static server without range requests. It omits Content-Length under /live/.

    /redirect leads to /private/v.m3u8, and sets the cookie that /private/ requires. /digest rejects every login.
    """

    class Handler(SimpleHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            if self.path.startswith("/redirect"):
                self.send_response(302)
                self.send_header("Location", "/private/v.m3u8")
                self.send_header("Set-Cookie", "session=1; Path=/")
                self.end_headers()
            elif self.path == "/digest":
                self.send_response(401)
                self.send_header("WWW-Authenticate", 'Digest realm="camera", nonce="1", qop="auth"')
                self.end_headers()
            elif self.path.startswith("/private/") and "session=1" not in self.headers.get("Cookie", ""):
                self.send_error(403)
            else:
                super().do_GET()

        def send_header(self, name, value):
            if name != "Content-Length" or not self.path.startswith("/live/"):
                super().send_header(name, value)

    with ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=directory)) as server:
        server.socket = tls.wrap_socket(server.socket, server_side=True) if tls else server.socket
        server.handle_error = lambda *_: None
        Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield f"{'https' if tls else 'http'}://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize("name", ["b.mp4", "b.mkv", "b.ts", "b.avi", "b.flv", "b.h264"])
def test_video_file_any_container_yields_all_frames_with_positions(name, clip, tmp_path, capsys):
    audio = [] if name.endswith("h264") else ["-f", "lavfi", "-i", "sine=d=4"]
    path = run_ffmpeg("-i", clip, *audio, "-c:v", "libx264", "-g", 10, "-bf", 2, tmp_path / name)
    captures = read_captures(path)
    assert decode_indices(captures) == list(range(FRAME_COUNT))
    positions = np.array([capture.position for capture in captures])
    np.testing.assert_allclose(np.diff(positions), 0.1, atol=0.002)
    assert positions[0] < 0.35
    assert decode_indices(islice(VideoFile.from_path(path).read_frames_from(round(positions[25], 3)), 2)) == [25, 26]
    assert not capsys.readouterr().err


@pytest.mark.parametrize("damaged", [0, 15, 37, 38, 39])
def test_video_file_corrupt_frame_loses_only_that_frame(damaged, clip, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.sources.videos.count_usable_cores", lambda: 4)
    path = run_ffmpeg("-i", clip, "-g", 1, tmp_path / "bad.mp4")
    with av.open(path) as container:
        offset = [packet.pos for packet in container.demux()][damaged]
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(b"\xff" * 8)
    assert decode_indices(read_captures(path)) == [index for index in range(FRAME_COUNT) if index != damaged]
    assert "damaged frames" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["bad.mkv", "bad.ts"])
def test_video_file_zeroed_range_continues_and_warns(name, clip, tmp_path, capsys):
    path = run_ffmpeg("-i", clip, "-g", 5, tmp_path / name)
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) * 6 // 10] = bytes(len(content) * 6 // 10 - len(content) // 2)
    path.write_bytes(content)
    assert decode_indices(read_captures(path))[-5:] == list(range(FRAME_COUNT - 5, FRAME_COUNT))
    assert "damaged frames" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["cut.mp4", "cut.mkv"])
def test_video_file_truncated_warns(name, clip, tmp_path, capsys):
    path = run_ffmpeg("-i", clip, "-c", "copy", "-movflags", "faststart", tmp_path / name)
    os.truncate(path, path.stat().st_size // 2)
    assert 15 < len(read_captures(path)) < 25
    assert "of the 4.0 s that it declares" in capsys.readouterr().err


def test_video_file_trimmed_or_sparse_does_not_warn(clip, tmp_path, capsys):
    trimmed = run_ffmpeg("-ss", 1.5, "-i", clip, "-c", "copy", tmp_path / "trimmed.mp4")
    assert decode_indices(read_captures(trimmed)) == list(range(15, FRAME_COUNT))
    pause = ["-vf", "setpts=PTS+gte(N\\,20)*100/TB", "-fps_mode", "vfr"]
    sparse = run_ffmpeg(
        "-i", clip, "-f", "lavfi", "-i", "anullsrc=r=8000:d=110", *pause, "-c:a", "flac", tmp_path / "s.mkv"
    )
    captures = read_captures(sparse)
    assert decode_indices(captures) == list(range(FRAME_COUNT))
    assert captures[20].position == pytest.approx(102)
    assert not capsys.readouterr().err


def test_video_file_rotation_and_non_utf8_tags_decodes_upright(clip, tmp_path):
    tags = ["-metadata:s:v", "rotate=90", "-metadata", os.fsdecode(b"title=\xc4\xff")]
    path = run_ffmpeg("-i", clip, "-c", "copy", *tags, tmp_path / os.fsdecode(b"12:30 \xff%d.mp4"))
    run_ffmpeg("-i", f"file:{path}", "-frames:v", 1, tmp_path / "upright.png")
    np.testing.assert_allclose(
        read_captures(path)[0].pixels, read_captures(tmp_path / "upright.png")[0].pixels, atol=40
    )


@pytest.mark.parametrize("name", ["v.mp4", "v.ts", "v.mkv", "v.m3u8"])
def test_network_stream_finite_video_plays_once(name, clip, tmp_path):
    run_ffmpeg("-i", clip, "-crf", 5, "-g", 10, tmp_path / name)
    with run_web_server(tmp_path) as address:
        frames = list(islice(FrameFeed(open_sources([f"{address}/{name}"]), Event()), 100))
    assert decode_indices(frames) == list(range(FRAME_COUNT))
    assert frames[-1].position == pytest.approx(3.9)


@pytest.mark.parametrize("name", ["v.mp4", "v.m3u8", "redirect.m3u8", "redirect"])
def test_network_stream_https_with_redirects_and_cookies_yields_all_frames(name, clip, tmp_path, monkeypatch):
    (tmp_path / "private").mkdir()
    run_ffmpeg(
        "-i", clip, "-c", "copy", "-movflags", "faststart", tmp_path / (name if "v." in name else "private/v.m3u8")
    )
    files = ["-keyout", tmp_path / "key", "-out", tmp_path / "certificate", "-addext", "subjectAltName=IP:127.0.0.1"]
    request = [
        "req",
        "-x509",
        "-newkey",
        "ec",
        "-pkeyopt",
        "ec_paramgen_curve:P-256",
        "-nodes",
        "-subj",
        "/CN=127.0.0.1",
        *files,
    ]
    subprocess.run([find_program("openssl"), *request], check=True, capture_output=True)
    (tls := ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)).load_cert_chain(tmp_path / "certificate", tmp_path / "key")
    monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "certificate"))
    with run_web_server(tmp_path, tls) as address:
        assert decode_indices(open_sources([f"{address}/{name}"])[0].connect(Event())) == list(range(FRAME_COUNT))


def test_network_stream_unknown_length_is_live(clip, tmp_path):
    (tmp_path / "live").mkdir()
    run_ffmpeg("-i", clip, "-c", "copy", tmp_path / "live/v.ts")
    with run_web_server(tmp_path) as address:
        (source,) = open_sources([f"{address}/live/v.ts"])
        assert decode_indices(islice(source.read_captures(Event()), FRAME_COUNT + 1)) == [*range(FRAME_COUNT), 0]
    assert source.live


def test_network_stream_live_playlist_is_paced_evenly_and_ends(clip, tmp_path, monkeypatch, capsys):
    playlist = run_ffmpeg(
        "-i", clip, "-g", 10, "-sc_threshold", 0, "-hls_time", 1, "-hls_flags", "omit_endlist", tmp_path / "live.m3u8"
    )

    class Clock(Event):
        """Advances only while the source waits."""

        now = 0.0

        def wait(self, seconds):
            self.now += seconds

    monkeypatch.setattr(network, "time", SimpleNamespace(monotonic=lambda: clock.now))
    clock, times = Clock(), []
    with run_web_server(tmp_path) as address:
        (source,) = open_sources([f"{address}/live.m3u8"])
        for _ in islice(source.read_captures(clock), 100):
            times.append(clock.now)
            if len(times) == 1:
                playlist.write_text(playlist.read_text() + "#EXT-X-ENDLIST\n")
    assert len(times) == 30  # a player joins three segments from the end
    np.testing.assert_allclose(np.diff(times), 0.1, atol=0.001)
    assert "gives no frames" not in capsys.readouterr().err


def test_network_stream_rejected_digest_login_is_retried(tmp_path, capsys):
    with run_web_server(tmp_path) as address:
        (source,) = open_sources([f"{address.replace('//', '//admin:wrong@')}/digest"])
        assert not list(source.read_captures(Mock(is_set=lambda: False, wait=lambda _: True)))
    assert "401 Unauthorized" in capsys.readouterr().err


def test_file_sequence_directory_sorts_naturally_and_lists_skipped_files(clip, tmp_path, capsys):
    (directory := tmp_path / "drive").mkdir()
    (tmp_path / "more").mkdir()
    for index, name in enumerate(["drive/f1.png", "drive/f2.png", "drive/f10.png", "more/a.png", "drive/.a.png"]):
        write_image(tmp_path / name, create_frame(index))
    (directory / "linked").symlink_to(tmp_path / "more")
    (directory / "circle").symlink_to(directory)
    (directory / "notes.txt").touch()
    shutil.copy(clip, directory / "f3.mp4")
    assert decode_indices(read_captures(directory)) == [0, 1, *range(FRAME_COUNT), 2, 3]
    assert ": .a.png, circle, notes.txt." in capsys.readouterr().err


def test_sample_frames_long_video_is_evenly_spaced(clip, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.sources.videos._MAX_SAMPLED_FRAMES", 20)
    assert decode_indices(SimpleNamespace(pixels=each) for each in sample_frames(clip, 4)) == [0, 10, 20, 30]


def test_open_file_source_audio_only_raises(tmp_path):
    with pytest.raises(RtiodError, match="not a video"):
        open_file_source(run_ffmpeg("-f", "lavfi", "-i", "sine=d=1", tmp_path / "audio.mp4"))


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_video_writer_variable_rate_keeps_timing_and_plays_unclosed(name, tmp_path):
    times = np.cumsum([0, *np.random.default_rng(0).uniform(0.02, 0.3, FRAME_COUNT - 1)])
    with VideoWriter(tmp_path / name, 10) as writer:
        for index, seconds in enumerate(times):
            writer.write(create_frame(index)[:95, :127], seconds)
        snapshot = shutil.copy(writer.path, tmp_path / f"cut-{name}")
    np.testing.assert_allclose([capture.position for capture in read_captures(writer.path)], times, atol=0.001)
    assert read_captures(snapshot)[-1].position > times[-1] - 1.5


@pytest.mark.parametrize("name", ["v.mp4", "v.mkv"])
def test_video_writer_full_disk_raises_and_leaves_playable_file(name, clip, tmp_path):
    script = f"""
import resource, numpy, pathlib
from rtiod_runtime.utils.video_writer import VideoWriter
resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))
with VideoWriter(pathlib.Path({name!r}), 10) as writer:
    for _ in range(500):
        writer.write(numpy.random.randint(0, 255, (96, 128, 3), "uint8"))
"""
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.stderr.endswith(f"File too large: '{name}'\n")
    assert len(read_captures(tmp_path / name)) >= 10


@pytest.mark.parametrize(
    ("name", "options"), [("v.mkv", ("-c", "copy", "-aspect", "8:3")), ("v.ts", ("-vf", "setsar=2", "-c:v", "libx264"))]
)
def test_video_file_non_square_pixels_yields_display_size(name, options, clip, tmp_path):
    assert read_captures(run_ffmpeg("-i", clip, *options, tmp_path / name))[0].pixels.shape == (96, 256, 3)


@pytest.mark.parametrize("color_range", ["tv", "pc"])
def test_video_file_bt709_yields_original_colors(color_range, tmp_path):
    write_image(tmp_path / "red.png", red := np.full((64, 64, 3), (32, 32, 208), np.uint8))
    conversion = f"scale=out_color_matrix=bt709:out_range={color_range},format=yuv420p"
    tags = ("-colorspace", "bt709", "-color_range", color_range)
    path = run_ffmpeg("-i", tmp_path / "red.png", "-vf", conversion, *tags, tmp_path / "v.mp4")
    np.testing.assert_allclose(read_captures(path)[0].pixels, red, atol=4)
