"""`learn` in its default mode."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np
import pytest

from rtiod import Detector, learn
from rtiod.continual.learn import UpdateRejectedError
from rtiod.continual.options import UpdateOptions
from rtiod.continual.phase_data import prepare_phase_data
from rtiod.continual.routing import route_classes
from rtiod.continual.single_object_images import FrameExpander
from rtiod.data.coco_writer import write_coco
from rtiod.data.dataset import BACKGROUND, Dataset
from rtiod.data.synthetic.route import write_new_signs
from rtiod.versioning.appearance import measure_appearance
from rtiod.versioning.replay_memory import ReplayMemory
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.backends.selection import resolve_backend_config
from rtiod_runtime.model_store.directory import ModelDirectory, get_default_model_path
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.model_store.preprocessing import Preprocessing
from rtiod_runtime.model_store.report import read_report
from rtiod_runtime.model_store.retention import read_retention
from rtiod_runtime.sources.files import sample_frames
from rtiod_runtime.utils.video_writer import VideoWriter
from support import ROOT, parse_json_lines, read_directory_contents, run_cli, run_failing, run_rtiod
from teaching import detect_names, read_replay_names, render_signs, write_sign

README_BLOCKS = (ROOT / "README.md").read_text().split("```")[1::2]
README_COMMANDS = [shlex.split(line) for line in re.findall(r"^rtiod ([^#\n]+)", "".join(README_BLOCKS), re.MULTILINE)]


@pytest.fixture
def taught_copy(taught, tmp_path):
    return shutil.copytree(taught, tmp_path / "copy")


def test_readme_commands_and_python_run(exported_starter, video, photo, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path))
    shutil.copytree(exported_starter, get_default_model_path())
    shutil.copy(video, "drive.mp4")
    shutil.copy(photo, "street.jpg")
    write_new_signs(tmp_path / "signs.json", images=10)
    for words in README_COMMANDS:
        run_rtiod(*words, *["--port", 0] * ("--port" in words))
    assert len(parse_json_lines((tmp_path / "detections.jsonl").read_text())) == 12
    assert ModelDirectory.open().read_current_number() < max(ModelDirectory.open().list_version_numbers())
    (python,) = (block for block in README_BLOCKS if block.startswith("python"))
    exec(python.removeprefix("python"), {})
    assert "stop" in capsys.readouterr().out


def test_learn_new_classes_are_detected_and_old_ones_stay(taught):
    assert detect_names(taught, ["charging point", "flood"]) == ["charging point", "flood"]
    assert detect_names(taught, ["stop", "keep right"]) == ["keep right", "stop"]
    report = read_report(directory := ModelDirectory(taught), 2)
    rows = [row for row in report.rows if row.taught]
    assert {(row.name, row.checked_on) for row in rows} == {(n, "held-out images") for n in ("flood", "charging point")}
    assert [row.threshold for row in rows] == Detector(taught).thresholds[-2:].tolist()
    assert all(row.found >= row.boxes / 2 > 0 == row.found_before for row in rows)
    assert "data:image/jpeg" in directory.get_report_path(2).read_text()


def test_learn_default_mode_needs_no_torch_export_or_weight_copy(model, tmp_path):
    labels, cache = write_sign(tmp_path / "signs.json", "flood"), read_directory_contents(model / "cache")
    program = "import sys, rtiod; rtiod.learn(*sys.argv[1:]); assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, labels, model], check=True)
    assert read_directory_contents(model / "cache") == cache
    assert os.path.samefile(*model.glob("versions/*/weights.safetensors"))  # noqa: PTH121


def test_learn_second_update_keeps_first_and_rollback_undoes_it(taught_copy, tmp_path):
    """Five boxes of a known class, spelt differently, in a file whose name is not UTF-8."""
    labels = write_sign(tmp_path / "more.json", "give way", "Give Way ").rename(
        tmp_path / os.fsdecode(b"stra\xdfe.json")
    )
    arguments = ("--new-classes", labels, "--model", taught_copy, "--replay-per-class", 3, "--json")
    report = json.loads(run_rtiod("learn", *arguments))
    assert (report["step"], report["reason"], report["source"]) == ("instant", None, r"stra\xdfe.json")
    assert len(Detector(taught_copy).classes) == 45
    assert detect_names(taught_copy, ["flood", "give way"]) == ["flood", "give way"]
    assert read_replay_names(taught_copy) == {"flood", "charging point", "give way"}
    assert len(list(taught_copy.glob("versions/0003/replay/*"))) == 9

    run_rtiod("rollback", "--model", taught_copy)
    assert read_replay_names(taught_copy) == {"flood", "charging point"}
    assert read_retention(ModelDirectory(taught_copy)).replay_per_class == 3


def test_learn_one_image_without_box_teaches_class(model, tmp_path):
    frame = render_signs(["flood"], seed=3, distance=3.0)
    widest = frame.xyxy[(frame.xyxy[:, 2] - frame.xyxy[:, 0]).argmax()]
    left, top, right, bottom = np.add(widest, (-14, -14, 14, 14)).astype(int)
    cv2.imwrite(str(tmp_path / "flood.png"), frame.read()[top:bottom, left:right])
    report = learn(tmp_path / "flood.png", model)
    assert any("new views of flood" in gap for gap in report.unchecked)
    assert detect_names(model, ["flood", "stop"]) == ["flood", "stop"]


def test_learn_one_box_in_partial_frame_teaches_class(model, tmp_path):
    frame = render_signs(["flood", "flood"], seed=3)
    assert len(frame.labels) > 1
    write_coco(tmp_path / "one.json", [ClassInfo(name="flood")], [frame.select_boxes(slice(1))])
    (row,) = (row for row in learn(tmp_path / "one.json", model, partial=True).rows if row.taught)
    assert (row.found, row.false) == (1, 0)
    assert "flood" in detect_names(model, ["flood"])


def test_learn_negative_video_removes_false_alarms_of_own_class_only(model, tmp_path):
    """One class is taught from two kinds of sign, and then the second kind is declared a false alarm."""
    frames = [render_signs([sign], 20 + n, n / 3) for sign in ("flood", "charging point") for n in range(3)]
    write_coco(tmp_path / "signs.json", [ClassInfo(name="flood")], frames)
    learn(tmp_path / "signs.json", model)
    with VideoWriter(tmp_path / "drive.mp4", 5) as writer:
        for step in range(6):
            writer.write(render_signs(["charging point", "stop"], distance=step / 2).read())
    nearest = sample_frames(tmp_path / "drive.mp4", 6)[-1]
    assert sorted(set(Detector(model)(nearest).names)) == ["flood", "stop"]
    learn(model=model, negatives=tmp_path / "drive.mp4")
    assert set(Detector(model)(nearest).names) == {"stop"}
    assert detect_names(model, ["flood"]) == ["flood"]


def test_learn_negative_box_suppresses_only_that_box(taught_copy, tmp_path):
    frame = render_signs(["stop", "keep right"])
    write_coco(tmp_path / "wrong.json", [ClassInfo(name="stop")], [frame.select_boxes(frame.labels == 0)])
    learn(model=taught_copy, negatives=tmp_path / "wrong.json")
    assert set(Detector(taught_copy)(tmp_path / "wrong/00000.jpg").names) == {"keep right"}
    (kept,) = ReplayMemory.read(ModelDirectory(taught_copy).read_version()).negatives
    assert kept.labels[~kept.crowd].tolist() == [BACKGROUND]


def test_learn_negatives_that_relabel_every_example_warn_about_class(model, tmp_path):
    report = learn(write_sign(tmp_path / "flood.json", "flood", images=2), model, steps=5)
    assert report.warnings == ["--steps had no effect, since this mode trains nothing; add --mode branch to train."]
    (warning,) = learn(model=model, negatives=tmp_path / "flood").warnings
    assert warning.startswith("All examples of flood now have another label")


def test_learn_negatives_without_false_alarm_create_no_version(model, tmp_path):
    cv2.imwrite(str(tmp_path / "sky.png"), np.full((200, 300, 3), 200, np.uint8))
    assert "nothing to learn" in run_rtiod("learn", "--negatives", tmp_path / "sky.png", "--model", model)
    assert ModelDirectory(model).list_version_numbers() == [1]
    assert "nothing to learn" in run_failing("learn", "--model", model)


def test_learn_new_name_for_known_sign_is_rejected_naming_that_class(model, tmp_path):
    labels = write_sign(tmp_path / "halt.json", "stop", "halt")
    status, output, _ = run_cli("learn", "--new-classes", labels, "--model", model, "--json")
    assert status == 3
    assert "sees halt as stop" in json.loads(output)["reason"]
    assert (ModelDirectory(model).list_version_numbers(), ModelDirectory(model).read_current_number()) == ([1, 2], 1)
    assert "Version 2: rejected because" in run_rtiod("history", "--model", model)


@pytest.mark.parametrize("has_class_ids", [True, False], ids=["format 4", "format 3"])
def test_learn_regression_set_applies_after_rename(has_class_ids, model, tmp_path):
    check = write_sign(tmp_path / "mine/stops.json", "stop", images=2)
    learn(model=model, check=check)
    if not has_class_ids:
        (path,) = model.glob("checks/*/labels.json")
        path.write_text(path.read_text().replace('"class_id"', '"unused"'))
    for old_name, new_name in (("stop", "halt"), ("halt", "full stop")):
        run_rtiod("classes", "rename", old_name, new_name, "--model", model)
    with pytest.raises(UpdateRejectedError, match="full stop loses 2 of 2 objects on checks/stops"):
        learn(model=model, negatives=tmp_path / "mine/stops")


def test_learn_in_memory_dataset_teaches_class(model):
    report = learn(Dataset(Path("arrays"), [ClassInfo(name="flood")], [render_signs(["flood"], seed=3)]), model)
    assert report.source == "arrays"
    assert "flood" in detect_names(model, ["flood"])


def test_route_classes_sends_only_unproposed_objects_to_general_network(model):
    frame, parent = render_signs(["flood"]), ModelState.load(ModelDirectory(model))
    frame = frame.with_boxes(np.array([(5, 5, 35, 35), (50, 5, 90, 35)]), np.array([1, 2]), np.zeros(2, bool))
    examples = Dataset(Path(), [ClassInfo(name=name) for name in ("flood", "cloud", "Car")], [frame])
    data = prepare_phase_data(parent, examples, None, UpdateOptions(), "")
    assert route_classes(parent, data, FrameExpander(parent)) == ({43}, {44, 45})
    assert data.classes[45].meaning == "car"
    assert parent.network.detector.backend_config == resolve_backend_config(parent.manifest, "cpu")


def test_learn_calibrated_threshold_is_kept(taught_copy, tmp_path):
    directory = ModelDirectory(taught_copy)
    parent = directory.read_version()
    classes = [info.model_copy(update={"threshold": 0.42, "auto_threshold": False}) for info in parent.manifest.classes]
    directory.add_copy(parent.path, parent.manifest.model_copy(update={"classes": classes}))
    learn(write_sign(tmp_path / "more.json", "flood"), taught_copy)
    assert set(Detector(taught_copy).thresholds) == {0.42}


def test_measure_appearance_rare_class_is_omitted(frames):
    images = [replace(frame, labels=np.array([0, int(number < 3)])) for number, frame in enumerate(frames)]
    memory = measure_appearance(images, Preprocessing(width=960, height=576))
    assert list(memory) == [0]
    assert len(memory[0].axes) == 5


@pytest.mark.parametrize("text", [None, "{", "[" * 100_000], ids=["missing", "cut short", "deeply nested"])
def test_learn_bad_labels_leave_model_unchanged(text, tiny, tmp_path):
    if text:
        (tmp_path / "signs.json").write_text(text)
    before = read_directory_contents(tiny)
    assert "signs.json" in run_failing("learn", "--new-classes", tmp_path / "signs.json", "--model", tiny)
    assert read_directory_contents(tiny) == before
