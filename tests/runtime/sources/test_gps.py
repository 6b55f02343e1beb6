import socket
import time
from dataclasses import replace
from functools import reduce
from itertools import count
from operator import xor
from threading import Event

import numpy as np
import pytest

from rtiod import RtiodError
from rtiod_runtime.sources.fix import format_timestamp, parse_timestamp
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.sources.gps import GpsdClient, GpxTrack
from rtsp import free_port, running
from support import find_program, wait_until

NOON = parse_timestamp("2026-06-01T12:00:00Z")


def format_gpx(*segments):
    """Each point is (seconds after noon, latitude, longitude[, more XML])."""
    text = (
        '<?xml version="1.0" encoding="UTF-8"?>\n<gpx xmlns="http://www.topografix.com/GPX/1/1"><trk><name>Köln</name>'
    )
    for points in segments:
        text += "<trkseg>"
        for seconds, latitude, longitude, *extra in points:
            text += f'<trkpt lat="{latitude}" lon="{longitude}"><time>{format_timestamp(NOON + seconds)}</time>'
            text += f"{''.join(extra)}</trkpt>\n"
        text += "</trkseg>"
    return text + "</trk></gpx>"


def format_nmea(body):
    return f"${body}*{reduce(xor, body.encode()):02X}\r\n"


@pytest.fixture
def locate(tmp_path):
    def locate_in_track(content, seconds, encoding="utf-8"):
        (tmp_path / "track").write_text(content, encoding)
        fix = GpxTrack(tmp_path / "track", 0, []).locate(Frame(0, "camera 0", 0, np.zeros(1), time=NOON + seconds))
        return fix and (round(fix.latitude, 7), round(fix.longitude, 7))

    return locate_in_track


@pytest.mark.parametrize(
    ("seconds", "expected"), [(-9, None), (30, (3, -179.5)), (41, (4, -179)), (70, None), (109, None)]
)
def test_gpx_track_interpolates_only_within_segments(seconds, expected, locate):
    assert locate(format_gpx([(0, 0, 179), (40, 4, -179)], [(100, 9, 0)]), seconds) == expected


@pytest.mark.parametrize(
    ("gap", "latitude", "expected"), [(8, 51, (50.5, 8)), (60, 51, None), (60, 50, (50, 8)), (1800, 50, None)]
)
def test_gpx_track_gap_in_segment_is_interpolated_only_if_short_or_stationary(gap, latitude, expected, locate):
    points = [(-2, 50, 8), (-1, 50, 8), (0, 50, 8), (gap, latitude, 8), (gap + 1, latitude, 8)]
    assert locate(format_gpx(points), gap / 2) == expected


@pytest.mark.parametrize("point", [(1, 0, 0), (1, 20, 20, "<fix>none</fix>"), (1, 91, 8), (1, "nan", 8)])
def test_gpx_track_point_without_fix_is_ignored(point, locate):
    assert locate(format_gpx([(0, 50, 8), point, (2, 52, 8)]), 1) == (51, 8)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("end", [None, -21, -40])
def test_gpx_track_any_encoding_or_truncation_is_read(encoding, end, locate):
    assert locate(format_gpx([(0, 50, 8), (2, 52, 8), (3, 53, 8)])[:end], 1, encoding) == (51, 8)


def test_nmea_log_skips_void_corrupt_and_other_sentences(locate):
    log = [
        format_nmea("GPRMC,120000.00,A,3330.000,S,07015.000,W,0,0,010626,,,A"),
        format_nmea("GPGSV,1,1,00"),
        format_nmea("GPRMC,120001.00,V,1000.000,S,07015.000,W,0,0,010626,,,N"),
        format_nmea("GPRMC,120001.50,A,1000.000,S,07015.000,W,0,0,010626,,,A").replace("1000", "2000"),
        "[1780315202]" + format_nmea("GNRMC,120002,A,3336.000,S,07015.000,W,,,010626,,"),
        "$GPRMC,120003.00,A,33",
    ]
    assert locate("".join(log), 1) == (-33.55, -70.25)


@pytest.mark.parametrize(
    "content",
    [
        "",
        "\0\1",
        "<html/>",
        '<gpx><rte><rtept lat="1" lon="2"/></rte></gpx>',
        '<!DOCTYPE gpx [<!ENTITY a "b">]><gpx/>',
        format_gpx([(0, "50,1", 8)]),
    ],
)
def test_gpx_track_without_valid_points_raises(content, locate):
    with pytest.raises(RtiodError, match=r"track .*; export"):
        locate(content, 0)


def test_gpsd_client_real_gpsd_reports_position_and_lost_fix(monkeypatch):
    monkeypatch.setattr("rtiod_runtime.sources.gps._GPSD_TIMEOUT_SECONDS", 1)  # without a fix, gpsd may stay silent
    port, stop, seconds = free_port(), Event(), count()
    frame = Frame(0, "camera 0", 0, np.zeros(1))
    with socket.create_server(("127.0.0.1", 0)) as receiver:
        device = f"tcp://127.0.0.1:{receiver.getsockname()[1]}"
        gpsd = GpsdClient(f"127.0.0.1:{port}", stop)
        assert gpsd.has_fix is False
        with running(find_program("gpsd"), "-N", "-n", "-b", "-S", port, device), receiver.accept()[0] as connection:

            def send_sentence(status, mode):
                clock = "12{:02}{:02}.00".format(*divmod(next(seconds), 60))
                body = f"GPRMC,{clock},{status},5030.000,N,00815.000,W,0.0,0.0,010626,,,{mode}"
                connection.sendall(format_nmea(body).encode())
                return gpsd.has_fix

            wait_until(lambda: send_sentence("A", "A"))
            assert gpsd.locate(replace(frame, captured=time.monotonic()))[:2] == (50.5, -8.25)
            wait_until(lambda: not send_sentence("V", "N"))
    stop.set()
    assert gpsd.locate(replace(frame, captured=time.monotonic() + 60)) is None
