import json
from pathlib import Path

import numpy as np
import pytest

from rtiod import RtiodError
from rtiod.data.coco_writer import write_coco
from rtiod.data.dataset import Dataset
from rtiod.experiments import protocol
from rtiod.experiments.metrics import compute_mean_class_angle
from rtiod.experiments.splits import order_classes, parse_phase_sizes, split_images
from rtiod.models import presets
from rtiod.models.config import PRESETS
from rtiod.training.hardware import Hardware
from support import run_failing, run_rtiod
from toy_training import CLASSES, TOY_CONFIG, draw_squares


@pytest.mark.parametrize(("phases", "sizes"), [("70+10", [70, 10]), ("40+10×4", [40, 10, 10, 10, 10])])
def test_parse_phase_sizes_expands_repeats(phases, sizes):
    assert parse_phase_sizes(phases) == sizes


@pytest.mark.parametrize("phases", ["4", "2+1", "2+0+2", "two+two"])
def test_order_classes_with_invalid_phases_raises(phases):
    with pytest.raises(RtiodError, match="--phases"):
        order_classes(Dataset(Path(), CLASSES, []), phases, None, most_frequent=False)


def test_order_classes_with_most_frequent_drops_rarest():
    dataset = Dataset(Path(), CLASSES, [draw_squares([0, 0, 1], 0), draw_squares([2, 2, 2], 0)])
    ordered = order_classes(dataset, "1+1", None, most_frequent=True)
    assert [info.name for info in ordered.classes] == ["R", "B"]
    assert [image.labels.tolist() for image in ordered.images] == [[1, 1], [0, 0, 0]]


def test_split_images_gives_disjoint_images_with_own_labels():
    images = [draw_squares([0, 1, 2, 3], seed) for seed in range(200)]
    phases = split_images(images, [2, 1, 1])
    assert sorted(image.image_key for phase in phases for image in phase) == sorted(image.image_key for image in images)
    assert [{tuple(image.labels) for image in phase} for phase in phases] == [{(0, 1)}, {(2,)}, {(3,)}]
    assert list(map(len, phases)) == pytest.approx([100, 50, 50], abs=15)


def test_mean_class_angle_of_orthogonal_means_is_90():
    assert compute_mean_class_angle(np.eye(3).repeat(2, 0), np.arange(3).repeat(2)) == pytest.approx(90)


@pytest.fixture
def arguments(tmp_path, monkeypatch):
    """The toy model replaces the preset. Each image shows the classes of one phase."""
    rates = presets.LearningRates(2e-2, 2e-2)
    preset = presets.ModelPreset(rates, rates, 0, input_pixels=128**2, activation_bytes=1, cpu_batch_size=4)
    monkeypatch.setitem(PRESETS, "tiny", TOY_CONFIG)
    monkeypatch.setattr(presets, "_NARROW_RTDETR", preset)
    monkeypatch.setattr(Hardware, "half_precision", None)
    monkeypatch.setattr("rtiod.continual.train_phase.initialize_backbone", lambda *_: None)
    images = [draw_squares([(0, 1, 0), (2, 3, 2)][seed % 2], seed) for seed in range(50)]
    write_coco(tmp_path / "labels.json", CLASSES, images)
    return ["protocol", "--data", tmp_path / "labels.json", "--phases", "2+2", "--preset", "tiny"]


def test_protocol_fine_tuning_forgets_and_replay_retains(arguments, tmp_path, monkeypatch):
    arguments += ["--base-steps", 60, "--steps", 40, "--joint-steps", 1, "--out", tmp_path / "run"]
    arguments += ["--recipe", "fine-tuning", "--recipe", "cl-detr+replay"]
    printed = run_rtiod(*arguments)
    joint, fine_tuned, replayed = json.loads((tmp_path / "run/results.json").read_text())
    base_ap = fine_tuned["old"] + fine_tuned["forgetting"]
    assert base_ap > 20
    assert fine_tuned["old"] < base_ap / 2 < replayed["old"]
    assert min(fine_tuned["new"], replayed["new"]) > 10
    assert replayed["gap"] == pytest.approx(joint["all"] - replayed["all"])
    assert 0 <= replayed["instability"] <= 1
    assert (tmp_path / "run/results.png").is_file()

    monkeypatch.delattr(protocol, "train_phase")
    assert run_rtiod(*arguments) == printed


def test_protocol_applies_prior_queries_from_first_phase_and_manifold_to_first_memory(arguments, tmp_path, monkeypatch):
    calls, train_phase = [], protocol.train_phase

    def record_phase(student, images, exemplars, config, **options):
        calls.append((student.model.base.decoder.selector.uses_prototypes, [image.path for image in exemplars]))
        return train_phase(student, images, exemplars, config, **options)

    monkeypatch.setattr(protocol, "train_phase", record_phase)
    arguments += ["--base-steps", 1, "--steps", 2]
    recipes = ["--recipe", "fas", "--recipe", "fas-without-manifold", "--recipe", "fas-without-prior-queries"]
    run_rtiod(*arguments, *recipes, "--out", tmp_path / "run")
    _joint, first, fas, random_memory, plain_first, plain = calls
    assert [call[0] for call in (first, fas, plain_first, plain)] == [True, True, False, False]
    assert len(fas[1]) == len(random_memory[1]) == 2  # a tenth of the first phase's images
    assert fas[1] != random_memory[1]

    calls.clear()
    run_rtiod(*arguments, "--recipe", "fas", "--seed", 1, "--models-from", tmp_path / "run", "--out", tmp_path / "seed")
    assert len(calls) == 1
    arguments += ["--recipe", "hier-detr", "--models-from", tmp_path / "run"]
    assert "has no hier-detr model" in run_failing(*arguments, "--out", tmp_path / "other")
    assert "holds other files" in run_failing(*arguments, "--out", tmp_path)
