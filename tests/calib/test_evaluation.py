import json
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from rtiod import Detections
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod_calib.evaluation import evaluate_detections
from rtiod_runtime.model_store.manifest import ClassInfo
from support import DATA, needs_data, run_rtiod


@settings(max_examples=10)
@given(st.integers(0, 10**6))
def test_evaluate_detections_matches_pycocotools(seed):
    """The model numbers and spells the classes differently, and has one more."""
    rng = np.random.default_rng(seed)
    images, detections, annotations, results = [], [], [], []
    for number in range(6):
        xywh = rng.integers(10, 90, (8, 4)).astype(float)
        labels, crowd = np.arange(8) % 3, rng.random(8) < 0.15 * (number > 0)
        images.append(
            LabelledImage(Path(), 200, 200, np.hstack((xywh[:, :2], xywh[:, :2] + xywh[:, 2:])), labels, crowd)
        )
        for box, label, is_crowd in zip(xywh.tolist(), labels.tolist(), crowd.tolist(), strict=True):
            entry = {"image_id": number, "category_id": label, "bbox": box, "area": box[2] * box[3]}
            annotations.append({**entry, "id": len(annotations) + 1, "iscrowd": int(is_crowd)})
        predicted, scores = xywh + rng.normal(0, 2, (8, 4)), rng.random(8)
        predicted_labels = np.where(rng.random(8) < 0.7, labels, rng.integers(4, size=8))
        xyxy = np.hstack((predicted[:, :2], predicted[:, :2] + predicted[:, 2:]))
        detections.append(Detections(xyxy, scores, 3 - predicted_labels, ("other", "C", "B", "A"), 1))
        for box, label, confidence in zip(predicted.tolist(), predicted_labels.tolist(), scores.tolist(), strict=True):
            results.append({"image_id": number, "category_id": label, "bbox": box, "score": confidence})
    ground_truth = COCO()
    ground_truth.dataset = {
        "info": {},
        "images": [{"id": number} for number in range(6)],
        "categories": [{"id": label} for label in range(3)],
        "annotations": annotations,
    }
    ground_truth.createIndex()
    reference = COCOeval(ground_truth, ground_truth.loadRes(results), "bbox")
    reference.evaluate()
    reference.accumulate()
    reference.summarize()

    result = evaluate_detections(Dataset(Path(), [ClassInfo(name=name) for name in "abc"], images), detections)
    assert [result.ap, result.ap50, result.ap75] == pytest.approx(100 * reference.stats[:3], abs=1e-6)


def test_eval_backends_agree_and_unknown_class_scores_zero(model, labels, tmp_path):
    document = json.loads(labels.read_text())
    document["categories"][2]["name"] = "unicorn"
    for image in document["images"]:
        image["file_name"] = str(labels.parent / image["file_name"])
    (tmp_path / "test.json").write_text(json.dumps(document))
    run_rtiod("export", "--model", model, "--precision", "fp32", "--served")  # faster than in a child process
    onnx, torch = (
        json.loads(run_rtiod("eval", "--data", tmp_path / "test.json", "--model", model, "--json", *options))
        for options in (["--precision", "fp32"], ["--backend", "torch"])
    )
    assert onnx["ap"] == pytest.approx(torch["ap"], abs=0.1)
    assert onnx["unknown_classes"] == ["unicorn"]
    assert onnx["per_class"]["unicorn"]["ap"] == 0
    assert onnx["per_class"]["stop"]["ap50"] > 80


@needs_data
def test_eval_starter_on_gtsdb_reaches_published_ap(model):
    result = json.loads(run_rtiod("eval", "--data", DATA / "gtsdb/test27.json", "--model", model, "--json"))
    assert result["precision"] == "int8"
    assert result["ap"] >= 88
