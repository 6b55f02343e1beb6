import signal
import socket
from contextlib import closing
from itertools import islice
from threading import Event
from unittest.mock import MagicMock

import cv2
import numpy as np
import psutil
import pytest

from rtiod import RtiodError
from rtiod_runtime.sources.factory import open_sources
from rtiod_runtime.sources.feed import FrameFeed
from rtsp import PASSWORD, RtspCamera
from support import find_program, wait_until
from web_support import serve_in_thread


@pytest.fixture(autouse=True)
def shorten_retry_interval(monkeypatch):
    monkeypatch.setattr("rtiod_runtime.sources.cameras._RETRY_SECONDS", 0.1)


def test_serve_rtsp_camera_down_or_stalled_reconnects(model, video, tmp_path, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.sources.network.STALL_SECONDS", 2)
    monkeypatch.setattr("rtiod_runtime.sources.cameras.print_message", (messages := []).append)
    camera = RtspCamera(video, tmp_path)
    with serve_in_thread(model, camera.url) as (_, read_records):

        def wait_for_frames():
            record_count = len(read_records())
            wait_until(lambda: len(read_records()) > record_count + 12)

        wait_until(lambda: messages)
        with camera.start_server() as server:
            wait_for_frames()
            server.send_signal(signal.SIGSTOP)
            wait_until(lambda: "gives no frames" in messages[-1])
        with camera.start_server():
            wait_for_frames()
    assert "stop" in {detection["class"] for record in read_records() for detection in record["detections"]}
    assert PASSWORD not in str(messages) + str(read_records())


def test_feed_unresponsive_cameras_do_not_block_other_sources(video, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.sources.network.STALL_SECONDS", 600)
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.settimeout(60)
        addresses = [f"rtsp://127.0.0.1:{server.getsockname()[1]}/{number}" for number in range(8)]
        feed = FrameFeed(open_sources([*addresses, str(video)]), stop := Event())
        assert next(iter(feed)).name == str(video)
        connections = [server.accept()[0] for _ in addresses]  # all are open at once
        stop.set()
        for connection in connections:
            connection.close()
    feed.close()


def test_gstreamer_odd_width_yields_pixels_and_restarts():
    find_program("gst-launch-1.0")
    pipeline = (
        "videotestsrc pattern=red num-buffers=4 ! video/x-raw,width=101,height=37,framerate=50/1 ! appsink drop=1"
    )
    (source,) = open_sources([pipeline])
    captures = list(islice(source.read_captures(Event()), 6))
    assert (source.name, source.fps) == ("videotestsrc pipeline", 50)
    for capture in captures:
        np.testing.assert_allclose(capture.pixels, np.full((37, 101, 3), (0, 0, 255)), atol=3)


@pytest.mark.parametrize(
    ("pipeline", "cause"),
    [(f"nosuchsrc password={PASSWORD} ! queue", "nosuchsrc"), (f"videotestsrc pattern={PASSWORD} ! queue", "pattern")],
)
def test_gstreamer_invalid_pipeline_raises_without_values(pipeline, cause):
    find_program("gst-launch-1.0")
    with pytest.raises(RtiodError, match=cause) as error:
        next(open_sources([pipeline])[0].read_captures(Event()))
    assert PASSWORD not in str(error.value)


def test_gstreamer_pipeline_with_password_appears_in_no_command_line():
    find_program("gst-launch-1.0")
    with closing(open_sources([f"videotestsrc name={PASSWORD} ! queue"])[0].read_captures(Event())) as captures:
        next(captures)
        assert PASSWORD not in str([child.cmdline() for child in psutil.Process().children(recursive=True)])


@pytest.mark.parametrize(("input_size", "mode"), [((640, 640), (1280, 720)), ((1920, 1088), (1920, 1080))])
def test_usb_camera_input_size_selects_mjpg_mode(input_size, mode, monkeypatch):
    monkeypatch.setattr(cv2, "VideoCapture", device := MagicMock())
    device().get.return_value, device().read.return_value = 15, (True, np.zeros((1, 1, 3)))
    next(open_sources(["2"], input_size)[0].read_captures(Event()))
    device.assert_called_with(2, cv2.CAP_V4L2)
    assert [call.args for call in device().set.call_args_list] == [
        (cv2.CAP_PROP_FOURCC, cv2.VideoWriter.fourcc(*"MJPG")),
        (cv2.CAP_PROP_FRAME_WIDTH, mode[0]),
        (cv2.CAP_PROP_FRAME_HEIGHT, mode[1]),
    ]
