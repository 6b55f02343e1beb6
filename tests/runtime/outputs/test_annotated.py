from types import SimpleNamespace

import av
import numpy as np
import pytest

from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.outputs.annotated import open_video_output
from rtiod_runtime.outputs.blur import NO_BLUR, ImageBlur, blur_boxes
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.outputs.rotation import find_numbered_files
from rtiod_runtime.sources.frame import Frame
from rtiod_runtime.utils.output_paths import OutputGuard

NO_DETECTIONS = Detections(np.zeros((0, 4)), np.zeros(0), np.zeros(0, int), (), 1)


def write_video(path, frame_count, live=False, max_bytes=None, blur=NO_BLUR):
    rng = np.random.default_rng(0)
    with open_video_output(path, [SimpleNamespace(live=live, fps=10)], OutputGuard(), max_bytes, blur) as write_result:
        for index in range(frame_count):
            frame = Frame(0, "source", index, rng.integers(0, 256, (64, 64, 3), np.uint8), playback=index / 10)
            write_result(FrameResult(frame, NO_DETECTIONS, NO_DETECTIONS))


def read_video(path):
    with av.open(path) as container:
        return [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_video_file_run_replaces_only_file_runs(suffix, tmp_path):
    write_video(tmp_path / f"a{suffix}", 2)
    write_video(tmp_path / f"a{suffix}", 3)
    write_video(tmp_path / f"b{suffix}", 4, live=True)
    write_video(tmp_path / f"b{suffix}", 5)
    assert {path.stem: len(read_video(path)) for path in tmp_path.iterdir()} == {"a": 3, "b": 4, "b.2": 5}


def test_video_size_limit_deletes_oldest_own_segments(tmp_path):
    (tmp_path / "a.2.mp4").write_text("a user's file")
    write_video(tmp_path / "a.mp4", 300, live=True, max_bytes=200_000)
    user_file, *segments = find_numbered_files(tmp_path / "a.mp4").values()
    assert user_file.read_text() == "a user's file"
    assert 100_000 < sum(path.stat().st_size for path in segments) < 210_000
    assert segments[0].name != "a.3.mp4"
    assert all(read_video(path) for path in segments)


def test_video_blur_removes_detail_only_inside_boxes(tmp_path):
    blur = ImageBlur(lambda _: SimpleNamespace(xyxy=np.array([[0.0, 0, 30, 64]])))
    write_video(tmp_path / "a.mp4", 1, blur=blur)
    (pixels,) = read_video(tmp_path / "a.mp4")
    assert pixels[:, :30].std() < 10 < 30 < pixels[:, 40:].std()


def test_blur_boxes_outside_frame_or_empty_leave_input_unchanged():
    pixels = np.random.default_rng(0).integers(0, 256, (40, 40, 3), np.uint8)
    original = pixels.copy()
    blurred = blur_boxes(pixels, np.array([[-20.0, -20, 20, 20], [50, 50, 60, 60], [30, 30, 30, 30]]))
    np.testing.assert_array_equal(pixels, original)
    np.testing.assert_array_equal((blurred != original).any(2).nonzero()[0].max(), 23)
