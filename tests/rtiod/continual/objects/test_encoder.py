"""The packaged general network on real photos."""

import shutil
from itertools import islice

import numpy as np
import pytest

import rtiod
from rtiod import Detector
from rtiod.data.formats import read_labels
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.inference.general_network import COCO_CLASSIFIERS, OBJECTNESS_ROW, GeneralNetwork
from rtiod_runtime.inference.token_samples import load_background_bank
from rtiod_runtime.sources.files import sample_frames
from rtiod_runtime.utils.backend_config import BackendConfig
from support import DATA, run_rtiod

needs_data = pytest.mark.skipif(not DATA.is_dir(), reason="needs ../shared/data")


@needs_data
def test_int8_and_float_graphs_agree_and_match_background_bank():
    pytest.importorskip("openvino")
    frame, bank = sample_frames(DATA / "video/highway.mp4", 1)[0], load_background_bank()
    configs = (BackendConfig("openvino", "int8"), BackendConfig("onnx", "fp32"))
    int8, fp32 = (GeneralNetwork(config, 1).compute_features(frame).token_embeddings for config in configs)
    assert 0.95 < (bank.whiten_embeddings(int8) * bank.whiten_embeddings(fp32)).sum(1).mean() < 0.9999
    assert 0.6 < ((fp32 - bank.mean) @ bank.whitening).std() < 1.2


@needs_data
def test_packaged_decoder_large_vehicles_improves_on_token_boxes():
    network, query_ious, token_ious = GeneralNetwork(BackendConfig("onnx", "fp32"), 1), [], []
    images = read_labels(DATA / "objects/vehicles/train.json").images
    wide = (image for image in images if len(image.labels) == 1 and np.ptp(image.xyxy[0, ::2]) > 0.8 * image.width)
    for image in islice(wide, 4):
        features = network.compute_features(image.read())
        xyxy, objectness = features.map_to_input(image.xyxy), COCO_CLASSIFIERS["tokens.weight"][OBJECTNESS_ROW]
        for ious, boxes, embeddings in ((query_ious, *features[:2]), (token_ious, *features[2:4])):
            ious.append(compute_pairwise_iou(xyxy, boxes[[(embeddings @ objectness).argmax()]]).item())
    assert np.mean(query_ious) > np.mean(token_ious) + 0.03


def test_detector_with_only_signs_does_not_run_general_network(model, photo, monkeypatch):
    monkeypatch.delattr(GeneralNetwork, "compute_features")
    assert "stop" in Detector(model)(photo).names


@needs_data
def test_mark_false_alarms_coco_class_suppresses_only_marked_object(model):
    frame = sample_frames(DATA / "video/highway.mp4", 1)[0]
    cars = Detector(model, classes=["car"])(frame)
    assert set(cars.names) == {"car"}
    run_rtiod("classes", "add", "car", "--model", model)
    rtiod.mark_false_alarms(frame, cars.xyxy[0], model)
    assert Detector(model, classes=["car"])(frame).to_list() == cars[1:].to_list()


@needs_data
def test_teach_one_photo_detects_other_cones_and_travels_in_pack(model, exported_starter, tmp_path):
    images = read_labels(DATA / "objects/cones/train.json").images
    example, *others = [image for image in images if len(image.labels) == 1][:4]
    other_model = shutil.copytree(exported_starter, tmp_path / "other")
    rtiod.teach(example.read(), example.xyxy, "cone", model)
    detector = Detector(model, classes="cone")
    results = detector([image.read() for image in others])
    ious = [
        compute_pairwise_iou(image.xyxy, each.xyxy).max(initial=0) for image, each in zip(others, results, strict=True)
    ]
    assert sum(iou > 0.5 for iou in ious) >= 2
    assert not len(detector(sample_frames(DATA / "video/highway.mp4", 1)[0]))

    run_rtiod("pack", "--model", model, "--out", pack_path := tmp_path / "cone.rtiod")
    run_rtiod("merge", pack_path, "--model", other_model)
    assert pack_path.stat().st_size < 100_000
    assert Detector(other_model, classes="cone")(others[0].read()).to_list() == results[0].to_list()
