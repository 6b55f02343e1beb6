import json
import pickle
import re
import shutil
import subprocess
import sys
import threading

import cv2
import numpy as np
import pytest
from PIL import ExifTags, Image

from rtiod import Detections, Detector, RtiodError
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.utils.images import read_image, resize_image
from support import build_command, parse_json_lines, read_directory_contents, run_failing, run_rtiod


def test_detect_command_same_image_equals_python(model, photo, frames):
    (line,) = parse_json_lines(run_rtiod("detect", photo, "--model", model))
    assert list(line) == ["source", "frame", "time", "model_version", "model_id", "detections"]
    assert (line["source"], line["frame"], line["model_version"]) == (str(photo), 0, 1)
    detections = Detector(model)(frames[0].read())
    assert line["detections"] == detections.to_list()
    assert sorted(detections.names) == ["speed limit 50", "stop"]
    assert compute_pairwise_iou(frames[0].xyxy, detections.xyxy).max(1).min() > 0.8


@pytest.mark.parametrize("scale", [0.6, 4])
def test_detector_resized_frame_returns_frame_pixels(scale, model, frames):
    frame = frames[0]
    detections = Detector(model)(resize_image(frame.read(), round(frame.width * scale), round(frame.height * scale)))
    assert compute_pairwise_iou(frame.xyxy * scale, detections.xyxy).max(1).min() > 0.75


def test_detections_mask_equals_higher_threshold(model, photo):
    detections = Detector(model, threshold=0)(photo)
    assert detections[detections.scores >= 0.5].to_list() == Detector(model)(photo).to_list()
    assert detections[0].names == detections.names[:1]


def test_names_compared_with_string_returns_mask():
    detections = Detections(np.zeros((3, 4)), np.array([0.9, 0.8, 0.7]), np.array([1, 0, 1]), ("yield", "stop"), 1)
    assert detections[detections.names == "stop"].scores.tolist() == [0.9, 0.7]
    assert detections[(detections.names != "stop") & (detections.scores > 0.5)].names == ["yield"]
    assert len(detections[:0][detections[:0].names == "stop"]) == 0
    assert json.dumps(detections.names) == '["stop", "yield", "stop"]'
    assert (detections.names.count("stop"), "yield" in detections.names, bool(detections[:0].names)) == (2, True, False)
    with pytest.raises(TypeError):
        detections["stop" in detections.names]


@pytest.mark.parametrize(
    "image", [None, np.zeros((8, 8, 2), np.uint8), np.zeros((8, 8, 3)), np.zeros((0, 8, 3), np.uint8)]
)
def test_detector_unsupported_array_raises(image, model):
    with pytest.raises(RtiodError, match="uint8"):
        Detector(model)(image)


def test_detector_call_does_not_import_torch(model, photo):
    script = "import sys, rtiod.cli, rtiod_runtime.serve; rtiod.Detector(sys.argv[1])(sys.argv[2]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", script, model, photo], text=True).split()
    assert "rtiod_runtime.api" in modules
    assert "torch" not in modules


def test_detect_command_bad_image_fails_after_other_images(model, photo, tmp_path):
    for name in ("photos/a/1.png", "photos/b/1.png"):
        (tmp_path / name).parent.mkdir(parents=True)
        shutil.copy(photo, tmp_path / name)
    (tmp_path / "photos/a/2.jpg").write_text("not an image")
    outputs = ("--out", tmp_path / "detections.jsonl", "--save", tmp_path / "marked")
    assert "2.jpg cannot be read" in run_failing("detect", tmp_path / "photos", "--model", model, *outputs)
    assert len(parse_json_lines((tmp_path / "detections.jsonl").read_text())) == 2
    marked = sorted((tmp_path / "marked").iterdir())
    assert len(marked) == 2
    assert np.abs(read_image(marked[0]).astype(int) - read_image(photo)).max() > 100


def test_detect_command_output_is_input_refuses(model, labels, tmp_path):
    photos = shutil.copytree(labels.with_suffix(""), tmp_path / "photos")
    before = read_directory_contents(photos)
    assert "both an input and an output" in run_failing("detect", photos, "--model", model, "--save", photos)
    assert read_directory_contents(photos) == before


def test_detect_command_closed_pipe_prints_no_error(model, labels):
    arguments = build_command("detect", *[labels.with_suffix("")] * 20, "--model", model)
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        assert process.stderr.read() == b""


def test_detect_command_video_suggests_serve(tiny, video):
    assert f"rtiod serve {video}" in run_failing("detect", video, "--model", tiny)
    assert "rtiod serve" in run_failing("detect", video.parent, "--model", tiny)


def test_cli_version_and_help_flags_print():
    assert re.fullmatch(r"rtiod \d+\.\d+\.\d+\S*\n", run_rtiod("--version"))
    assert run_rtiod("-h") == run_rtiod("--help")
    assert "--save" in run_rtiod("detect", "-h")


def test_detector_any_image_form_returns_same_detections(model, photo):
    detector, rotated = Detector(model), Image.open(photo).transpose(Image.Transpose.ROTATE_90).convert("RGBA")
    rotated.getexif()[ExifTags.Base.Orientation] = 6
    forms = [str(photo), photo.read_bytes(), Image.open(photo), rotated, read_image(photo)]
    assert [detections.to_list() for detections in detector(forms)] == [detector(photo).to_list()] * 5
    assert detector([]) == []
    with pytest.raises(RtiodError, match="cannot be read"):
        detector(b"not an image")


def test_detections_draw_and_to_supervision_keep_boxes(model, photo):
    detections, pixels = Detector(model)(photo), read_image(photo)
    left, top, _, bottom = detections.xyxy[0].round().astype(int)
    assert (detections.draw(pixels)[top:bottom, left] != pixels[top:bottom, left]).any(1).all()
    pytest.importorskip("supervision")
    converted = detections.to_supervision()
    assert converted["class_name"].tolist() == detections.names
    np.testing.assert_array_equal(converted.xyxy, detections.xyxy)
    assert detections[:0].to_supervision().is_empty()


def test_stream_left_early_ends_its_threads(model, video, frames):
    detector, threads = Detector(model), set(threading.enumerate())
    results = list(detector.stream(video))
    assert [result.frame.index for result in results] == list(range(len(frames)))
    assert len(results[0].detections.track_ids) == len(results[0].detections) > 0
    assert results[0].draw().shape == results[0].frame.pixels.shape
    for _ in detector.stream(video):
        break
    assert set(threading.enumerate()) <= threads
    script = "import sys, rtiod; next(stream := rtiod.Detector(sys.argv[1]).stream(sys.argv[2]))"
    assert not subprocess.run([sys.executable, "-c", script, model, video], timeout=120).returncode


def test_detect_command_classes_option_filters(model, photo):
    def names(*options):
        (line,) = parse_json_lines(run_rtiod("detect", photo, "--model", model, *options))
        return sorted(record["class"] for record in line["detections"])

    assert names("--classes", "STOP") == ["stop"]
    assert names("--classes", "speed*,keep right") == ["speed limit 50"]
    assert names("--classes", "stop", "--classes", "speed limit 50") == names()
    assert "did you mean 'stop'" in run_failing("detect", photo, "--model", model, "--classes", "stopp")


@pytest.mark.parametrize(
    ("conversion", "channel_order"),
    [(cv2.COLOR_BGR2BGRA, "bgr"), (cv2.COLOR_BGR2RGB, "rgb"), (cv2.COLOR_BGR2RGBA, "rgb")],
)
def test_detector_other_channel_layout_equals_bgr(conversion, channel_order, model, photo):
    pixels = cv2.cvtColor(read_image(photo), conversion)
    assert Detector(model, channel_order=channel_order)(pixels).to_list() == Detector(model)(photo).to_list()


def test_detector_grey_array_equals_three_equal_channels(model, photo):
    detector, grey = Detector(model, 0.1), read_image(photo)[..., 1]
    expected = detector(np.dstack([grey] * 3)).to_list()
    assert detector(grey).to_list() == detector(grey[..., None]).to_list() == expected != []


def test_detector_call_threshold_applies_to_that_call(model, photo):
    detector = Detector(model)
    assert len(detector(photo, threshold=1)) == 0 < len(detector(photo)) < len(detector(photo, threshold=0))


def test_detector_unpickled_keeps_its_arguments(model, photo):
    detector = Detector(model, 0.2, classes=["stop"])
    restored = pickle.loads(pickle.dumps(detector))
    assert restored(photo).to_list() == detector(photo).to_list()
    assert (restored(photo).names, restored.threshold) == (["stop"], 0.2)
    assert pickle.loads(pickle.dumps(detector(photo))).names == ["stop"]


def test_detector_follow_switches_to_new_version(model, photo):
    following, pinned = Detector(model, follow=True), Detector(model)
    run_rtiod("classes", "rename", "stop", "halt", "--model", model)
    assert "halt" in following(photo).names
    assert "stop" in pinned(photo).names


def test_track_consecutive_frames_keeps_track_ids(model, photo):
    detector = Detector(model)
    results = [detector.track(photo, index / 10) for index in range(5)]
    assert len(set(results[0].track_ids)) == 2
    assert results[-1].track_ids.tolist() == results[0].track_ids.tolist()
    assert not set(detector.track(photo, 0.5, camera="rear").track_ids) & set(results[0].track_ids)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": 3}, "model=3"),
        ({"threshold": "high"}, "threshold='high'"),
        ({"threshold": 2}, "threshold=2"),
        ({"threads": -1}, "threads=-1"),
        ({"classes": ["stopp"]}, "did you mean 'stop'"),
        ({"classes": []}, "classes="),
        ({"version": 99}, "no version 99"),
        ({"version": 1, "follow": True}, "follow=True"),
        ({"model": "x" * 5000}, "xxx"),
    ],
)
def test_detector_invalid_argument_raises_rtiod_error(arguments, message, model):
    with pytest.raises(RtiodError, match=message):
        Detector(**{"model": model} | arguments)
