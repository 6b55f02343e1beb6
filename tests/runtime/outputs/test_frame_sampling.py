import json

import numpy as np
import pytest

from rtiod.data.formats import read_labels
from rtiod_runtime.inference.detections import Detections
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.outputs.frame_sampling import FrameSampler
from rtiod_runtime.outputs.result import FrameResult
from rtiod_runtime.serve import serve
from rtiod_runtime.sources.frame import Frame
from support import run_failing


def sample_frame(directory, brightness):
    """An uncertain frame, through a new sampler each time, as after a restart."""
    sampler = FrameSampler(directory, 3)
    detections = Detections(np.array([(5, 5, 30, 30)], np.float32), np.array([0.4]), np.array([0]), ("sign",), 1)
    sampler.write(
        FrameResult(Frame(0, "camera", 0, np.full((64, 64, 3), brightness, np.uint8)), detections, detections)
    )
    sampler.close()


def test_serve_without_keep_frames_stores_no_frame(model, photo):
    serve([str(photo)], model)
    assert not list(model.rglob("frame-*"))
    serve([str(photo)], model, keep_frames=5)
    assert list((model / "kept").rglob("frame-*.jpg"))


def test_learn_uncorrected_labels_is_refused(tiny):
    sample_frame(ModelDirectory(tiny), 0)
    assert "model's own labels" in run_failing("learn", "--new-classes", tiny / "kept/uncertain", "--model", tiny)


def test_frame_sampler_full_set_keeps_most_distinct_frames(tiny):
    directory = ModelDirectory(tiny)
    for brightness in (0, 1, 2, 20, 40, 240, 241, 120, 30):
        sample_frame(directory, brightness)
    images = read_labels(directory.kept_frames_path / "uncertain").images
    assert sorted(int(image.read().mean()) for image in images) == [0, 120, 240]
    assert len(list(directory.kept_frames_path.rglob("*.jpg"))) == 3


@pytest.mark.parametrize(("name", "keeps_original"), [("labels.json", True), ("mine.json", True), ("mine.json", False)])
def test_frame_sampler_edited_labels_renames_directory(name, keeps_original, tiny):
    directory = ModelDirectory(tiny)
    for brightness in (0, 20, 40):
        sample_frame(directory, brightness)
    original = directory.kept_frames_path / "uncertain/labels.json"
    original.with_name(name).write_text(original.read_text().replace('"sign"', '"corrected"'))
    if not keeps_original:
        original.unlink()
    sample_frame(directory, 200)
    edited = read_labels(directory.kept_frames_path / "uncertain-edited-1" / name)
    assert (edited.classes[0].name, len(edited.images)) == ("corrected", 3)
    assert len(json.loads(original.read_text())["images"]) == 1
