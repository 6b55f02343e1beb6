"""`learn --mode branch` and `--mode full`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from rtiod import Detector, learn
from rtiod.continual.idle_cores import use_idle_cores
from rtiod.continual.replay.sources import collect_pseudo_labelled_exemplars
from rtiod.data.coco_writer import write_coco
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.outputs.frame_sampling import get_confident_frames_directory
from rtiod_runtime.utils.cpu import count_usable_cores
from support import run_failing, run_rtiod
from teaching import detect_names, render_signs, write_sign


@pytest.fixture(scope="module")
def branched(exported_starter, tmp_path_factory):
    """The starter with one sign in its gallery, and then another in a branch."""
    root = tmp_path_factory.mktemp("branched")
    model = shutil.copytree(exported_starter, root / "model")
    learn(write_sign(root / "first.json", "charging point"), model, "instant")
    return model, learn(write_sign(root / "second.json", "flood", images=12), model, "branch", steps=45)


def test_branch_learns_class_and_leaves_others_exact(branched, photo):
    model, report = branched
    assert [(row.name, row.step, row.checked_on) for row in report.rows if row.taught] == [
        ("flood", "branch", "held-out images")
    ]
    assert [detect_names(model, [sign]) for sign in ("charging point", "flood")] == [["charging point"], ["flood"]]
    before, after = (Detector(model, version=number) for number in (2, 3))
    assert after.precision == "int8"
    assert after(photo).to_list() == before(photo).to_list() != []
    assert after.version.manifest.embedding_id == before.version.manifest.embedding_id
    assert after.version.manifest.provenance.details["steps"] == 45


def test_branch_int8_export_keeps_parity(branched):
    assert json.loads(run_rtiod("calib", "parity", "--model", branched[0], "--json"))["agreement"] >= 0.9


def test_branch_class_in_pack_requires_images(branched, model, tmp_path):
    assert "--pictures" in run_rtiod("pack", "--model", branched[0], "--out", tmp_path / "bare.rtiod")
    assert "has flood in a branch" in run_failing("merge", tmp_path / "bare.rtiod", "--model", model)
    assert ModelDirectory(model).list_version_numbers() == [1]


def test_full_update_of_sign_and_object_without_replay_crops_learns_both_and_keeps_old_classes(model):
    signs = [render_signs(["flood"], 20 + index, index % 5 / 2) for index in range(8)]
    pixels = cv2.circle(np.full((288, 512, 3), 120, np.uint8), (200, 150), 70, (0, 140, 255), -1)
    images = [*signs[:3], LabelledImage.from_array(pixels, [(130, 80, 270, 220)], [1]), *signs[3:]]
    classes = [ClassInfo(name="flood"), ClassInfo(name="sports ball")]
    report = learn(Dataset(Path("mixed"), classes, images), model, "full", steps=2)
    assert [(row.name, row.step, row.missed) for row in report.rows if row.taught] == [
        ("sports ball", "full", 0),
        ("flood", "full", 0),
    ]
    assert {change.header.kind for change in ModelState.load(ModelDirectory(model)).log.changes.values()} == {
        "examples"
    }
    before, after = (ModelDirectory(model).read_version(number).manifest for number in (1, 2))
    assert (report.step, after.branch_classes) == ("full", 0)
    assert after.weights_sha256 != before.weights_sha256
    assert detect_names(model, ["flood", "stop"]) == ["flood", "stop"]
    assert detect_names(model, ["keep right", "give way"]) == ["give way", "keep right"]


def test_pseudo_labelled_exemplars_contradicted_labels_are_dropped(model):
    """The kept frames hold a stop sign, a keep-right sign, and a give-way sign that an earlier version misread."""
    directory = ModelDirectory(model)
    parent = ModelState.load(directory)
    frames = [render_signs([sign]).select_boxes(slice(1)) for sign in ("stop", "keep right", "give way")]
    kept = [LabelledImage.from_array(frame.read(), frame.xyxy, [label]) for label, frame in enumerate(frames)]
    write_coco(
        get_confident_frames_directory(directory)[0],
        [ClassInfo(name=name) for name in ("stop", "keep right", "danger")],
        kept,
    )

    def list_replayed_names(*user_frames):
        return {
            parent.classes[image.labels[0]].name
            for image in collect_pseudo_labelled_exemplars(directory, parent, user_frames, [])
        }

    assert list_replayed_names() == {"stop", "keep right"}
    assert list_replayed_names(LabelledImage.from_array(frames[0].read(), frames[0].xyxy, [len(parent.classes)])) == {
        "keep right"
    }


def test_use_idle_cores_busy_core_is_left_and_threads_are_restored():
    default_count = torch.get_num_threads()
    torch.set_num_threads(cores := count_usable_cores() + 1)
    spin = [sys.executable, "-c", "print(flush=True)\nwhile True: pass"]
    with subprocess.Popen(spin, stdout=subprocess.PIPE) as busy:
        try:
            busy.stdout.readline()
            with use_idle_cores():
                assert torch.get_num_threads() <= max(1, count_usable_cores() - 1)
            assert torch.get_num_threads() == cores
        finally:
            busy.kill()
            torch.set_num_threads(default_count)
