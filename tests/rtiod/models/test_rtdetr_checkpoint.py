"""Imported checkpoints against transformers, the oracle."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors import safe_open

from hub_checkpoints import NAMES, randomised_checkpoint
from rtiod import Detector
from rtiod.models.config import PRESETS
from rtiod.models.pretrained.rtdetr_checkpoint import load_rtdetr_checkpoint, read_preprocessing
from rtiod.models.weights import TorchBackend
from rtiod.versioning.init import init
from support import run_failing


def assert_equal_queries(oracle, processor, imported, frame):
    """Return transformers' detections, after checking that the model has a query for each of the best 100."""
    height, width = frame.shape[:2]
    with torch.no_grad():
        outputs = oracle(**processor(Image.fromarray(frame[..., ::-1].copy()), return_tensors="pt"))
    (expected,) = processor.post_process_object_detection(outputs, threshold=0, target_sizes=[(height, width)])
    queries = TorchBackend(imported.network)(imported.preprocessing.prepare_input(frame))
    boxes, size = imported.preprocessing.map_boxes_to_frame(queries.boxes, width, height), np.tile((width, height), 2)
    assert np.ptp(expected["scores"][:100].numpy()) > 0.01
    for box, label, score in zip(*(expected[key][:100].numpy() for key in ("boxes", "labels", "scores")), strict=True):
        same_box = (np.abs(boxes - box.clip(0, size)) / size).max(1) < 1e-3
        assert (np.abs(queries.scores[same_box, label] - score) < 1e-3).any()
    return expected


@pytest.mark.parametrize(
    ("family", "preset", "processor_options"),
    [
        ("RTDetrV2", "r18", {"size": {"height": 128, "width": 192}, "do_normalize": True}),
        ("RTDetr", "r50", {"size": {"height": 192, "width": 128}}),
    ],
)
def test_imported_queries_equal_transformers(family, preset, processor_options, frames, tmp_path):
    oracle, processor = randomised_checkpoint(tmp_path / "hub", family, preset, processor_options)
    with safe_open(tmp_path / "hub" / "model.safetensors", "pt") as file:
        keys = " ".join(file.keys())
    assert all(older in keys for older in ("out_proj", "layers.0.fc1", "encoder.encoder"))

    imported = load_rtdetr_checkpoint(str(tmp_path / "hub"))
    assert [info.name for info in imported.classes] == NAMES
    assert imported.network.config == PRESETS[preset]
    assert_equal_queries(oracle, processor, imported, frames[0].read())


def test_init_with_transformers_5_keys_serves_best_detection_of_transformers(frames, tmp_path):
    size, frame = {"size": {"height": 128, "width": 192}}, frames[0].read()[::2, ::2].copy()
    oracle, processor = randomised_checkpoint(tmp_path / "hub", "RTDetrV2", "r18", size, save_original_format=False)
    expected = assert_equal_queries(oracle, processor, load_rtdetr_checkpoint(str(tmp_path / "hub")), frame)
    init(tmp_path / "model", str(tmp_path / "hub"))
    best = Detector(tmp_path / "model", 0, backend="onnx")(frame)[0]
    assert best.names == [NAMES[expected["labels"][0]]]
    assert best.scores[0] == pytest.approx(expected["scores"][0].item(), abs=1e-3)
    assert best.xyxy[0] == pytest.approx(expected["boxes"][0].numpy().clip(0, np.tile(frame.shape[1::-1], 2)), abs=0.5)


@pytest.mark.parametrize(
    "options",
    [
        {"size": {"height": 96, "width": 160}, "do_pad": True, "pad_size": {"height": 192, "width": 192}},
        {"size": {"max_height": 160, "max_width": 150}, "do_pad": True, "pad_size": {"height": 160, "width": 192}},
        {
            "size": {"max_height": 128, "max_width": 128},
            "do_pad": True,
            "pad_size": {"height": 128, "width": 128},
            "do_normalize": True,
        },
        {"size": {"height": 96, "width": 160}, "pad_size": {"height": 192, "width": 192}},
    ],
)
def test_preprocessing_with_padding_equals_transformers(options, frames, tmp_path):
    processor, frame = transformers.RTDetrImageProcessorPil(**options), frames[0].read()
    processor.save_pretrained(tmp_path)
    preprocessing = read_preprocessing(tmp_path / "preprocessor_config.json")
    inputs = processor(Image.fromarray(frame[..., ::-1].copy()), return_tensors="np")
    expected = inputs["pixel_values"][0].transpose(1, 2, 0)[..., ::-1] * preprocessing.std + preprocessing.mean
    np.testing.assert_allclose(preprocessing.prepare_input(frame), expected, atol=0.51)
    if options.get("do_pad"):
        content = np.array([[0, 0, inputs["pixel_mask"][0, 0].sum(), inputs["pixel_mask"][0, :, 0].sum()]], np.float32)
        height, width = frame.shape[:2]
        assert preprocessing.map_boxes_to_frame(content / 2, width, height)[0] == pytest.approx(
            (0, 0, width / 2, height / 2)
        )


@pytest.mark.parametrize(
    ("config", "cause"),
    [({"model_type": "yolos"}, "model_type"), ({"model_type": "rt_detr_v2", "decoder_method": "discrete"}, "method")],
)
def test_import_of_unsupported_architecture_fails_without_directory(config, cause, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert cause in run_failing("init", "--model", tmp_path / "model", "--from", tmp_path)
    assert not (tmp_path / "model").exists()
