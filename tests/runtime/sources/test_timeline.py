"""Capture times and positions, from files on disk to fixes. The vehicle drives north at 1e-4 degrees a second."""

from datetime import datetime, timezone
from threading import Event

import av
import numpy as np
import pytest
from PIL import ExifTags, Image

from rtiod import RtiodError
from rtiod_runtime.sources.factory import open_sources
from rtiod_runtime.sources.feed import FrameFeed
from rtiod_runtime.sources.fix import format_timestamp
from rtiod_runtime.sources.gps import open_locator

NOON = datetime(2026, 6, 1, 12, tzinfo=timezone.utc).timestamp()
AT_NOON = {"creation_time": "2026-06-01T12:00:00Z"}


def write_clip(path, tags=None):
    """Write 2 frames that last 1 s each."""
    options = {"movflags": "use_metadata_tags"} if path.suffix.lower() == ".mp4" else {}
    with av.open(path, "w", options=options) as container:
        container.metadata.update(tags or {})
        stream = container.add_stream("libx264", rate=1, width=64, height=64)
        for frame in [av.VideoFrame.from_ndarray(np.zeros((64, 64, 3), np.uint8)) for _ in range(2)] + [None]:
            container.mux(stream.encode(frame))
    return path


def write_photo(path, exif_tags=None, gps_tags=None):
    exif = Image.Exif()
    for directory, names, tags in (
        (ExifTags.IFD.Exif, ExifTags.Base, exif_tags),
        (ExifTags.IFD.GPSInfo, ExifTags.GPS, gps_tags),
    ):
        exif[directory] = {names[name]: value for name, value in (tags or {}).items()}
    Image.new("RGB", (32, 32)).save(path, exif=exif)
    return path


def read_frames(*paths, **options):
    return list(FrameFeed(open_sources(list(map(str, paths)), join_files=True), Event(), **options))


@pytest.fixture
def locate(tmp_path_factory):
    """Returns each frame's position on a 200 s track from noon, as the seconds driven."""
    points = "".join(
        f'<trkpt lat="{50 + 1e-4 * second}" lon="8"><time>{format_timestamp(NOON + second)}</time></trkpt>'
        for second in range(200)
    )
    (track := tmp_path_factory.mktemp("track") / "track.gpx").write_text(
        f"<gpx><trk><trkseg>{points}</trkseg></trk></gpx>"
    )

    def locate_frames(*paths, offset=0, **options):
        locator = open_locator(open_sources(list(map(str, paths))), track, offset, None, False, Event())
        frames = sorted(read_frames(*paths, **options), key=lambda frame: frame.source)
        return [fix and round((fix.latitude - 50) * 1e4, 2) for fix in map(locator.locate, frames)]

    return locate_frames


@pytest.mark.parametrize(
    ("tags", "options", "expected"),
    [
        ({}, {}, [0, 1]),
        ({"creation_time": "1970-01-01T00:00:00Z"}, {}, [0, 1]),
        ({"creation_time": "2026-06-01T12:00:30Z"}, {}, [30, 31]),
        ({"creation_time": "2026-06-01T14:00:30Z"}, {"offset": -7200}, [30, 31]),
        ({"creation_time": "2026-06-01T12:00:30Z", "com.android.version": "14"}, {}, [28, 29]),
        (
            {"creation_time": "2026-06-01T12:00:30Z", "com.android.version": "14", "com.android.capture.fps": "0.1"},
            {},
            [10, 20],
        ),
        ({**AT_NOON, "com.apple.quicktime.creationdate": "2026-06-01T14:00:40+0200"}, {}, [40, 41]),
        (AT_NOON, {"time_scale": 15}, [0, 15]),
    ],
)
def test_video_recording_tags_give_position(tags, options, expected, locate, tmp_path):
    assert locate(write_clip(tmp_path / "drive.mp4", tags), **options) == expected


def test_video_outside_track_raises_with_offset(locate, tmp_path):
    with pytest.raises(RtiodError, match=r"--gpx-offset \(-7230 if"):
        locate(write_clip(tmp_path / "drive.mp4", {"creation_time": "2026-06-01T14:00:30Z"}))


@pytest.mark.parametrize(
    ("names", "tags", "expected"),
    [
        (("GX010001.MP4", "GX020001.MP4"), AT_NOON, [0, 1, 2, 3]),
        (("GOPR0001.MP4", "GP010001.MP4"), AT_NOON, [0, 1, 2, 3]),
        (("cam1.mp4", "cam2.mp4"), AT_NOON, [0, 1, 0, 1]),
        (("a1.mkv", "a2.mkv"), {}, [0, 1, 2, 3]),
        (("front.mkv", "rear.mkv"), {}, [0, 1, 0, 1]),
        (("20260601_140000_F.mkv", "20260601_140000_R.mkv"), {}, [0, 1, 0, 1]),
        (("20260601_140000.mkv", "20260601_140130.mkv"), {}, [0, 1, 90, 91]),
    ],
)
def test_clips_as_directory_or_arguments_share_one_timeline(names, tags, expected, locate, tmp_path):
    paths = [write_clip(tmp_path / name, tags) for name in names]
    assert locate(tmp_path) == locate(*paths) == expected


def test_untagged_clip_after_unreadable_clip_has_no_position(locate, tmp_path, monkeypatch):
    monkeypatch.setattr("rtiod_runtime.sources.feed.raise_for_bad_files", lambda *_: None)
    write_clip(tmp_path / "1.mkv"), (tmp_path / "2.mkv").touch(), write_clip(tmp_path / "3.mkv")
    assert locate(tmp_path) == [0, 1, None, None]


def test_clips_with_gap_restart_frame_numbers_and_start_segment(tmp_path):
    for index, start in enumerate(("12:00:00", "12:00:02", "13:00:00")):
        write_clip(tmp_path / f"{index}.mp4", {"creation_time": f"2026-06-01T{start}Z"})
    frames = read_frames(tmp_path)
    assert [frame.to_record()["frame"] for frame in frames] == [0, 1] * 3
    assert [frame.segment for frame in frames] == [0, 0, 0, 0, 1, 1]
    assert [frame.elapsed for frame in frames] == [0, 1, 2, 3, 3600, 3601]
    assert [frame.interval for frame in frames] == [0, 1, 1, 1, 0, 1]
    assert [frame.playback for frame in frames] == list(range(6))
    assert frames[-1].to_record()["capture_time"] == "2026-06-01T13:00:01.000Z"


def test_looped_video_repeats_capture_times_and_continues_elapsed(tmp_path):
    feed = FrameFeed(open_sources([str(write_clip(tmp_path / "a.mp4", AT_NOON))]), Event(), loop=True)
    times = [(frame.elapsed, frame.capture_time - NOON) for frame, _ in zip(feed, range(4), strict=False)]
    feed.close()
    assert times == [(0, 0), (1, 1), (2, 0), (3, 1)]


def test_photos_use_subseconds_and_zone_and_untagged_has_no_position(locate, tmp_path):
    write_photo(tmp_path / "1.jpg", {"DateTimeOriginal": "2026:06:01 12:00:02", "SubsecTimeOriginal": "09"})
    write_photo(tmp_path / "2.jpg", {"DateTimeOriginal": "2026:06:01 14:00:04", "OffsetTimeOriginal": "+02:00"})
    write_photo(tmp_path / "3.jpg", {"DateTimeOriginal": "0000:00:00 00:00:00"})
    assert locate(tmp_path) == [2.09, 4, None]
    assert read_frames(tmp_path)[1].elapsed == pytest.approx(1.91)


@pytest.mark.parametrize(
    ("overrides", "expected"),
    [
        ({}, {"latitude": -33.51, "longitude": -70.25}),
        (
            {"GPSDateStamp": "2026:06:01", "GPSTimeStamp": (12.0, 0.0, 2.5)},
            {"latitude": -33.51, "longitude": -70.25, "gps_time": "2026-06-01T12:00:02.500Z"},
        ),
        ({"GPSStatus": "V"}, None),
        ({"GPSLatitudeRef": ""}, None),
        ({"GPSLatitude": (0.0, 0.0, 0.0), "GPSLongitude": (0.0, 0.0, 0.0)}, None),
    ],
)
def test_photo_without_track_uses_valid_exif_position(overrides, expected, tmp_path):
    tags = {
        "GPSLatitude": (33.0, 30.0, 36.0),
        "GPSLatitudeRef": "S",
        "GPSLongitude": (70.0, 15.0, 0.0),
        "GPSLongitudeRef": "W",
    }
    (frame,) = read_frames(write_photo(tmp_path / "a.jpg", gps_tags=tags | overrides))
    fix = open_locator([], None, 0, None, False, Event()).locate(frame)
    assert (fix and fix.to_record()) == expected
