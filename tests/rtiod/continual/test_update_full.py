"""`learn --mode full` with classes of the general network."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

from rtiod import Detector, learn
from rtiod.continual.objects.budget import FitBudget
from rtiod.continual.objects.encoder import ObjectEncoder
from rtiod.continual.options import UpdateOptions
from rtiod.continual.phase_data import prepare_phase_data
from rtiod.continual.routing import select_general_labels
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod.data.formats import read_labels
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.inference.general_network import GeneralNetwork
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.utils.backend_config import BackendConfig
from support import DATA
from teaching import render_signs


def select_general_names(model):
    frame, parent = render_signs(["flood"]), ModelState.load(ModelDirectory(model))
    xyxy = np.array([(5, 5, 25, 25), (50, 5, 70, 25), (100, 5, 300, 105)])
    frame = frame.with_boxes(xyxy, np.array([1, 2, 3]), np.zeros(3, bool))
    examples = Dataset(Path(), [ClassInfo(name=name) for name in ("flood", "drone", "car", "cloud")], [frame])
    data = prepare_phase_data(parent, examples, None, UpdateOptions(), "")
    return {data.classes[label].name for label in select_general_labels(parent, data)}


def test_select_general_labels_starter_keeps_signs_and_small_new_objects(model):
    assert select_general_names(model) == {"car", "cloud"}


def test_select_general_labels_model_without_embedder_keeps_every_class(tiny):
    assert select_general_names(tiny) == set()


@pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data")
def test_full_update_of_object_trains_general_class_and_leaves_network(model):
    cones = read_labels(DATA / "objects/cones/train.json")
    example, *others = [image for image in cones.images if len(image.labels) == 1][:4]
    report = learn(replace(cones, images=[example]), model, "full", steps=20)
    assert (report.step, report.warnings) == ("full", [])
    before, after = (ModelDirectory(model).read_version(number).manifest for number in (1, 2))
    assert after.weights_sha256 == before.weights_sha256
    assert sum(map(bool, map(len, Detector(model, classes="cone")([image.read() for image in others])))) >= 2


def test_extract_payloads_after_deadline_reads_images_until_every_class_has_box(monkeypatch):
    pixels, calls = np.zeros((64, 64, 3), np.uint8), []
    features = GeneralNetwork(config := BackendConfig("onnx", "fp32"), 1).compute_features(pixels)
    monkeypatch.setattr(GeneralNetwork, "compute_features", lambda *_: calls.append(1) or features)
    images = [LabelledImage.from_array(pixels, [(8, 8, 40, 40)], [0]) for _ in range(100)]
    payloads = ObjectEncoder(config).extract_payloads(images, {0}, budget=FitBudget(step_count=1, deadline=0))
    assert list(payloads) == [0]
    assert 0 < len(calls) < len(images) / 2
