"""Wrong labels and corrections on real photos."""

from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from rtiod import Detector, learn
from rtiod.data.dataset import Dataset, LabelledImage, group_objects_by_class
from rtiod.data.formats import read_labels
from rtiod_runtime.acceptance.matching import match_images
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import ClassInfo
from support import DATA, needs_data, run_rtiod

pytestmark = needs_data


@pytest.fixture(scope="module")
def starter_state(exported_starter):
    """Its network caches each photo's queries, which no gallery update changes."""
    return ModelState.load(ModelDirectory(exported_starter))


def select_photos(state, name):
    images = read_labels(DATA / "abroad/known.json").reindex_after(state.classes).images
    label = state.manifest.class_names.index(name)
    return [image.select_boxes(image.labels == label) for image in images if label in image.labels]


def count_found(model, starter_state, photos):
    state = replace(ModelState.load(ModelDirectory(model)), network=starter_state.network)
    matches = match_images(photos, state.detect(photos), state.postprocessor.thresholds, ())
    return (matches.reported == matches.labels).sum()


@pytest.mark.parametrize(("name", "is_negative"), [("stop", False), ("stop", True), ("no entry", False)])
def test_learn_one_wrong_label_changes_only_its_own_sign(name, is_negative, starter_state, model):
    photos = select_photos(starter_state, name)
    count_before = count_found(model, starter_state, photos)
    photo = photos[0].select_boxes(slice(0 if is_negative else 1))
    dataset = Dataset(Path("wrong"), [ClassInfo(name="give way")], [replace(photo, labels=0 * photo.labels)])
    report = learn(model=model, **{"negatives" if is_negative else "new_classes": dataset})
    assert any(f"looks like {name}" in warning for warning in report.warnings)
    assert count_found(model, starter_state, photos) >= count_before - 2 > 20


def test_merge_wrong_label_in_pack_changes_only_its_own_sign(starter_state, model, tmp_path):
    photos = select_photos(starter_state, "stop")
    photo = replace(photos[0].select_boxes(slice(1)), labels=np.zeros(1, int))
    learn(Dataset(Path("wrong"), [ClassInfo(name="give way")], [photo]), model)
    run_rtiod("pack", "--model", model, "--out", tmp_path / "wrong.rtiod")
    run_rtiod("rollback", "--model", model)
    assert "looks like stop" in run_rtiod("merge", tmp_path / "wrong.rtiod", "--model", model)
    assert count_found(model, starter_state, photos) >= 40


def test_learn_misread_dark_sign_is_corrected_in_one_step(model):
    dataset, detector = read_labels(DATA / "gtsdb/train43.json"), Detector(model, backend="cpu")
    label = [info.name for info in dataset.classes].index("speed limit 60")

    def degrade_images():
        for sigma in (1.5, 2, 2.5):
            for image, index in group_objects_by_class(dataset.images)[label]:
                if len(image.labels) == 1:
                    pixels = cv2.GaussianBlur(image.read() // 4, (0, 0), sigma)
                    yield LabelledImage.from_array(pixels, image.xyxy[index], [0])

    misread = next(each for each in degrade_images() if set(detector(each.read()).names) - {"speed limit 60"})
    learn(Dataset(Path("sixty"), [ClassInfo(name="speed limit 60")], [misread]), model)
    corrected = Detector(model, backend="cpu")
    assert list(corrected(misread.read()).names) == ["speed limit 60"]
