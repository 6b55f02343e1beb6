"""`rtiod train`. The tests of the ResNet presets download timm's ResNet-18 on first use."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

from rtiod import RtiodError, train
from rtiod.continual import base_phase
from rtiod.data.coco_writer import write_coco
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod.models.config import PRESETS
from rtiod.models.detector import DetectionModel
from rtiod.models.pretrained import imagenet
from rtiod.training import checkpoint, trainer
from rtiod.training.auto_config import configure_model
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.retention import read_retention
from support import read_directory_contents, run_failing, run_rtiod
from toy_training import CLASSES, PREPROCESSING, TOY_CONFIG, draw_squares


@pytest.fixture(scope="module")
def squares(tmp_path_factory):
    path = tmp_path_factory.mktemp("squares") / "labels.json"
    write_coco(path, CLASSES[:3], [draw_squares([0, 1, 2], seed) for seed in range(8)])
    return path


@pytest.fixture
def toy_preset(monkeypatch):
    monkeypatch.setitem(PRESETS, "toy", TOY_CONFIG)
    monkeypatch.setattr("rtiod.continual.train_phase.initialize_backbone", lambda *_: None)


def test_train_command_stores_model_that_detects(squares, tmp_path):
    paths = ("--data", squares, "--model", tmp_path / "model")
    run_rtiod("train", *paths, "--preset", "small", "--steps", 60, "--size", "128x128", "--replay-per-class", 3)
    assert json.loads(run_rtiod("eval", *paths, "--json"))["ap50"] > 60
    assert read_retention(ModelDirectory(tmp_path / "model")).replay_per_class == 3


@pytest.mark.parametrize(
    ("sides", "preset", "size"), [((20, 30, 400), "small", (1280, 768)), ((20, 60, 400), "general", (640, 384))]
)
def test_configure_model_chooses_preset_and_size_by_median_object(sides, preset, size):
    image = LabelledImage.from_array(np.zeros((768, 1280, 3), np.uint8), [(0, 0, n, n) for n in sides], [0] * 3)
    name, _, preprocessing = configure_model(Dataset(None, [], [image]), None, None)
    assert (name, (preprocessing.width, preprocessing.height)) == (preset, size)


def test_load_imagenet_weights_into_resnet_d_approximates_source():
    torch.manual_seed(0)
    pixels = torch.nn.functional.interpolate(torch.randn(8, 3, 8, 8), 64, mode="bilinear")
    outputs = []
    for preset in ("tiny", "r18"):  # tiny has the source's own backbone
        backbone = DetectionModel(PRESETS[preset], PREPROCESSING, 1).backbone
        imagenet.load_imagenet_weights(backbone, PRESETS[preset].backbone, pixels)
        outputs.append(backbone.eval().stages[0](backbone.stem(pixels)).flatten())
    assert torch.corrcoef(torch.stack(outputs))[0, 1] > 0.7


@pytest.mark.usefixtures("toy_preset")
def test_train_after_interruption_resumes_to_same_weights(squares, tmp_path, monkeypatch):
    options = {"preset": "toy", "steps": 6, "hierarchy": True, "prior_queries": True}
    take_step, steps, weights = trainer.Trainer.take_step, [], []

    def interrupt_once(self, batch):
        steps.append(self.step)
        if len(steps) == 10:
            raise KeyboardInterrupt
        return take_step(self, batch)

    def record_weights(_directory, draft):
        weights.append(draft.network.state_dict())
        raise KeyboardInterrupt

    monkeypatch.setattr(checkpoint, "_INTERVAL_SECONDS", 0)
    monkeypatch.setattr(trainer.Trainer, "take_step", interrupt_once)
    monkeypatch.setattr(base_phase, "publish", record_weights)
    for name in ("uninterrupted", "resumed", "resumed"):
        with pytest.raises(KeyboardInterrupt):
            train(squares, tmp_path / name, **options)
    assert steps[6:] == [0, 1, 2, 3, 3, 4, 5]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    with pytest.raises(RtiodError, match="unfinished run"):
        train(squares, tmp_path / "resumed", seed=1, **options)


@pytest.mark.usefixtures("toy_preset")
def test_train_with_non_finite_loss_changes_no_file(squares, tiny, monkeypatch):
    before, compute_loss = read_directory_contents(tiny), trainer.compute_detection_loss
    monkeypatch.setattr(trainer, "compute_detection_loss", lambda *arguments: compute_loss(*arguments) * torch.nan)
    with pytest.raises(RtiodError, match="not finite"):
        train(squares, tiny, "toy", steps=3)
    assert read_directory_contents(tiny) == before


def test_train_under_torchrun_stores_one_version(squares, tmp_path):
    arguments = ["train", "--data", squares, "--model", tmp_path / "pair", "--steps", "3", "--preset", "general"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    subprocess.run([*torchrun, "--nproc-per-node=2", "-m", "rtiod", *arguments], check=True, timeout=300)
    directory = ModelDirectory(tmp_path / "pair")
    assert directory.list_version_numbers() == [1]
    assert directory.read_version().manifest.provenance.details["processes"] == 2
    assert not directory.checkpoint_path.exists()


@pytest.mark.parametrize(
    ("options", "cause"),
    [(["--preset", "huge"], "huge"), (["--minutes", "0"], "above 0"), (["--size", "100x100"], "multiples of 64")],
)
def test_train_with_invalid_option_creates_no_directory(options, cause, squares, tmp_path):
    assert cause in run_failing("train", "--data", squares, "--model", tmp_path / "model", *options)
    assert not (tmp_path / "model").exists()
