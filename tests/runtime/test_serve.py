import shutil
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Event, Thread
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from rtiod.data.synthetic.route import write_drive
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.directory import STARTER_PATH, ModelDirectory
from rtiod_runtime.model_store.version import write_manifest
from rtiod_runtime.serve import serve
from rtiod_runtime.serving.hot_reload import HotReloader
from rtiod_runtime.sources.factory import open_sources
from rtiod_runtime.sources.videos import VideoFile
from support import parse_json_lines, run_rtiod, start_serve, wait_until
from web_support import serve_in_thread


@pytest.fixture
def flaky_camera(frames):
    """An MJPEG camera on loopback that disconnects after 15 frames."""
    jpeg = cv2.imencode(".jpg", frames[0].read())[1].tobytes()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "multipart/x-mixed-replace; boundary=frame")
            self.end_headers()
            for _ in range(15):
                head = f"--frame\r\nContent-Type: image/jpeg\r\nContent-Length: {len(jpeg)}\r\n\r\n"
                self.wfile.write(head.encode() + jpeg + b"\r\n")
                time.sleep(0.05)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}/video"
        server.shutdown()


def test_serve_files_yield_all_frames_and_annotated_videos(model, video, labels, frames, tmp_path):
    directory = labels.with_suffix("")
    records = parse_json_lines(run_rtiod("serve", video, directory, "--model", model, "--video", tmp_path / "seen.mp4"))
    from_video = [record for record in records if record["source"] == str(video)]
    assert [record["frame"] for record in from_video] == list(range(len(frames)))
    assert "stop" in [detection["class"] for detection in from_video[0]["detections"]]
    assert [record["position"] for record in from_video] == [round(index / 25, 3) for index in range(len(frames))]
    assert abs(from_video[0]["time"] - time.time()) < 100
    assert [record["source"] for record in records if record not in from_video] == sorted(map(str, directory.iterdir()))
    for name in ("seen-1.mp4", "seen-2.mp4"):
        assert cv2.VideoCapture(str(tmp_path / name)).get(cv2.CAP_PROP_FRAME_COUNT) == len(frames)


def test_serve_version_swap_drops_no_frame_and_skips_broken_version(model, video, tmp_path):
    directory = ModelDirectory(model)
    with start_serve(tmp_path, video, "--loop", "--model", model) as served:
        wait_until(served.read_records)
        directory.add_copy(STARTER_PATH)
        wait_until(lambda: served.read_records()[-1]["model_version"] == 2)
        (model / "current").write_text("9")
        wait_until(lambda: "Still serving version 2" in (tmp_path / "log").read_text())
        directory.rollback(1)
        wait_until(lambda: served.read_records()[-1]["model_version"] == 1)
    assert [record["frame"] for record in served.read_records()] == list(range(len(served.read_records())))


def test_hot_reloader_overwritten_version_is_loaded(model, tmp_path):
    directory, other, stop = ModelDirectory(model), shutil.copytree(model, tmp_path / "other"), Event()
    version = ModelDirectory(other).read_version()
    classes = [info.model_copy(update={"name": info.name.upper()}) for info in version.manifest.classes]
    write_manifest(version.path, version.manifest.model_copy(update={"classes": classes}))
    reloader = HotReloader(directory, lambda current: VersionDetector(model, version=current), stop)
    reloader.start()
    try:
        shutil.copytree(other / "versions", model / "versions", dirs_exist_ok=True)
        wait_until(lambda: reloader.detector.classes[0].isupper())
    finally:
        stop.set()
    assert reloader.detector.version.number == version.number


def test_serve_camera_disconnect_reconnects_and_hides_password(model, flaky_camera, tmp_path):
    (tmp_path / "out.jsonl").write_text('{"frame": -1}')  # a power cut took its line break
    with start_serve(tmp_path, f"http://admin:hunter2@{flaky_camera}?pwd=hunter2", "--model", model) as served:
        wait_until(lambda: any(record["frame"] > 20 for record in served.read_records()))
    assert served.read_records()[0] == {"frame": -1}
    assert served.read_records()[-1]["source"] == f"http://{flaky_camera}"
    assert served.read_records()[-1]["detections"]
    assert "hunter2" not in (tmp_path / "log").read_text() + (tmp_path / "out.jsonl").read_text()


@pytest.mark.parametrize(
    ("name", "cause"), [("gone.mp4", "does not exist"), ("notes.txt", "not a video"), ("", "no images")]
)
def test_serve_invalid_source_leaves_output_unchanged(name, cause, tiny, tmp_path):
    (directory := tmp_path / "inputs").mkdir()
    (directory / "notes.txt").write_text("not a video\n" * 500)
    (tmp_path / "out.jsonl").write_text("earlier results")
    with pytest.raises(RtiodError, match=cause):
        serve([str(directory / name)], tiny, out=tmp_path / "out.jsonl")
    assert (tmp_path / "out.jsonl").read_text() == "earlier results"


def test_open_sources_equal_redacted_names_are_numbered():
    names = [source.name for source in open_sources(["rtsp://cam/live?channel=1", "rtsp://cam/live?channel=2"])]
    assert names == ["rtsp://cam/live", "rtsp://cam/live #2"]


def test_serve_restart_keeps_previous_video(tiny, flaky_camera, tmp_path):
    (tmp_path / "seen.mkv").write_text("yesterday")
    with serve_in_thread(tiny, f"http://{flaky_camera}", video=tmp_path / "seen.mkv") as (_, read_records):
        wait_until(lambda: len(read_records()) > 3)
    assert (tmp_path / "seen.mkv").read_text() == "yesterday"
    assert len(list(VideoFile.from_path(tmp_path / "seen.2.mkv").read_frames_from(0))) == len(read_records())


def test_serve_drive_keeps_track_ids_within_stride_zone_and_size(model, tmp_path):
    drive = write_drive(tmp_path / "drive.mp4")
    options = ("--stride", 2, "--zone", "0,0 0.5,0 0.5,1 0,1", "--min-box-size", 25)
    records = parse_json_lines(run_rtiod("serve", drive, "--model", model, *options))
    assert [record["frame"] for record in records] == list(range(0, 2 * len(records), 2))
    detections = [detection for record in records for detection in record["detections"]]
    boxes = np.array([detection["box"] for detection in detections])
    assert (boxes[:, 0] + boxes[:, 2]).max() <= next(VideoFile.from_path(drive).read_frames_from(0)).pixels.shape[1]
    assert (boxes[:, 2:] - boxes[:, :2]).max(1).min() >= 25
    track_ids = [detection["track_id"] for detection in detections if detection["class"] == "keep right"]
    assert len(track_ids) > 3
    assert len(set(track_ids)) == 1


def test_hot_reloader_class_only_change_reuses_backend(model):
    directory, stop = ModelDirectory(model), Event()
    reloader = HotReloader(directory, lambda version: VersionDetector(model, version=version), stop)
    backend = reloader.detector.backend
    reloader.start()
    try:
        run_rtiod("classes", "rename", "stop", "halt", "--model", model)
        wait_until(lambda: "halt" in reloader.detector.classes)
    finally:
        stop.set()
    assert reloader.detector.backend is backend


def test_serve_geotagged_photos_give_events_at_exif_position(model, photo, tmp_path):
    paths = [str(tmp_path / f"{second}.jpg") for second in range(2)]
    for second, path in enumerate(paths):
        exif = Image.Exif()
        exif[ExifTags.IFD.Exif] = {ExifTags.Base.DateTimeOriginal: f"2026:06:01 12:00:0{second}"}
        exif[ExifTags.IFD.GPSInfo] = dict(enumerate(("N", (50.0, 30.0, 0.0), "E", (8.0, 0.0, 0.0)), start=1))
        Image.open(photo).save(path, exif=exif)
    serve(paths, model, events=tmp_path / "events.jsonl", out=tmp_path / "out.jsonl")
    events = parse_json_lines((tmp_path / "events.jsonl").read_text())
    (event,) = (event for event in events if (event["status"], event["class"]) == ("ended", "stop"))
    assert (event["latitude"], event["longitude"], event["sightings"]) == (50.5, 8, 2)
    assert event["gps_time"] == event["capture_time"]


def test_serve_clips_as_arguments_give_frames_within_each_clip(tiny, video, frames, tmp_path):
    paths = [str(shutil.copy(video, tmp_path / name)) for name in ("a1.mp4", "a2.mp4")]
    serve(paths, tiny, events=tmp_path / "events.jsonl", out=tmp_path / "out.jsonl")
    records = parse_json_lines((tmp_path / "out.jsonl").read_text())
    expected = [(path, index) for path in paths for index in range(len(frames))]
    assert [(record["source"], record["frame"]) for record in records] == expected


def test_serve_only_sign_classes_selected_skips_general_network(model, photo, tmp_path, monkeypatch):
    run_rtiod("classes", "add", "car", "--model", model)
    monkeypatch.setattr(
        "rtiod_runtime.inference.object_detector.ObjectDetector.detect", detect := Mock(return_value=None)
    )
    serve([str(photo)], model, classes=["stop"], out=tmp_path / "out.jsonl")
    assert '"class": "stop"' in (tmp_path / "out.jsonl").read_text()
    assert not detect.called
    serve([str(photo)], model, classes=["car"], out=tmp_path / "out.jsonl")
    assert detect.called
