"""Each method through `train_phase`: a phase with all methods beside the same phase with only that method off."""

import copy
import time
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import pytest
import torch

from rtiod import RtiodError
from rtiod.continual.methods import Method
from rtiod.continual.methods.fas import AnchorDistillation
from rtiod.continual.methods.hard_negatives import HardNegatives
from rtiod.continual.methods.hier_detr import HierarchyLoss
from rtiod.continual.methods.imprinting import extract_object_queries, imprint_classifier
from rtiod.continual.student import create_student
from rtiod.continual.train_phase import PhaseConfig, train_phase
from rtiod.data.mosaic import ObjectPool
from rtiod.models.detector import DetectionModel
from rtiod.training import trainer
from rtiod.training.device_sampler import DeviceSampler
from rtiod.training.loop import Budget
from rtiod.training.matcher import match_queries
from toy_training import CLASSES, CPU, PREPROCESSING, TOY_CONFIG, draw_squares

OLD_CLASSES = [info.model_copy(update={"output": index}) for index, info in enumerate(CLASSES[:2])]
ALL_CLASSES = OLD_CLASSES + CLASSES[2:]
OLD_IMAGES = [draw_squares([0, 1, seed % 2], seed) for seed in range(16)]
# Each new image also shows an object of an old class, without a label.
NEW_IMAGES = [draw_squares([2, 3, seed % 2], seed).select_boxes(slice(2)) for seed in range(16)]
ALL_METHODS = frozenset(Method) - {Method.manifold, Method.prior_queries}  # test_protocol.py has these two
STEPS = 14


def create_sampler(images):
    return DeviceSampler([ObjectPool(images)], PREPROCESSING, CPU.device)


@cache
def train_parent():
    torch.manual_seed(0)
    model = DetectionModel(TOY_CONFIG, PREPROCESSING, 2)
    loop = trainer.Trainer(model, {model: 2e-2}, create_sampler(OLD_IMAGES), CPU, 0, batch_size=4)
    loop.run(Budget(0, 60))
    return loop.finish()


@cache
def run_phase(methods, branch=False):
    """Return the student, and the targets and the highest learning rate of each step."""
    parent, steps = copy.deepcopy(train_parent()), []
    torch.manual_seed(0)
    student = create_student(parent, ALL_CLASSES, {2, 3}, branch)
    take_step, compute_loss = trainer.Trainer.take_step, trainer.compute_detection_loss

    def record_step(self, batch):
        rate = max(group["initial_lr"] for group in self.optimizers[0].param_groups)
        steps.append(SimpleNamespace(labelled=batch.targets, rate=rate))
        return take_step(self, batch)

    def record_targets(decoder, decoded, targets, *arguments):
        steps[-1].pseudo_confidences = targets.confidences[:, steps[-1].labelled.labels.shape[1] :]
        return compute_loss(decoder, decoded, targets, *arguments)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(trainer.Trainer, "take_step", record_step)
        patch.setattr(trainer, "compute_detection_loss", record_targets)
        # The toy model has no real false positives, so its poorly localized queries serve as those.
        patch.setattr("rtiod.continual.methods.hard_negatives._MIN_SCORE", 1e-6)
        patch.setattr("rtiod.continual.methods.hard_negatives._MAX_OBJECT_IOU", 0.5)
        config = PhaseConfig(PREPROCESSING, methods, Budget(0, STEPS), batch_size=4, hardware=CPU)
        assert train_phase(student, NEW_IMAGES, OLD_IMAGES[:4], config) == STEPS
    return student, steps


def count_pseudo_labels(_student, steps):
    return sum(int((step.pseudo_confidences > 0).sum()) for step in steps)


def count_soft_labels(_student, steps):
    return sum(int((step.pseudo_confidences % 1 > 0).sum()) for step in steps)


def count_exemplars_in_main_stage(_student, steps):
    return sum(int((step.labelled.labels[step.labelled.present] < 2).sum()) for step in steps[:10])


def count_steps_at_replay_rate(_student, steps):
    return sum(step.rate == pytest.approx(0.3 * steps[0].rate) for step in steps)


def count_hard_negatives(_student, steps):
    """Unlike an object that the augmentation cropped, a negative lies inside the image, and is larger than padding."""
    boxes = torch.cat([step.labelled.boxes[~step.labelled.present] for step in steps])
    return int((((boxes[:, :2] - 0.5).abs() + boxes[:, 2:] / 2 < 0.5) & (boxes[:, 2:] > 0.02)).all(1).sum())


@pytest.mark.parametrize(
    ("method", "count"),
    [
        (Method.pseudo_labels, count_pseudo_labels),
        (Method.top_ten, count_soft_labels),
        (Method.replay, count_exemplars_in_main_stage),
        (Method.replay_stage, count_steps_at_replay_rate),
        (Method.hard_negatives, count_hard_negatives),
    ],
)
def test_train_phase_without_one_data_method_loses_its_samples(method, count):
    assert count(*run_phase(ALL_METHODS)) >= 4
    assert count(*run_phase(ALL_METHODS - {method})) == 0


@pytest.mark.parametrize("method", [Method.anchor_distillation, Method.hierarchy])
def test_train_phase_without_one_loss_ends_with_that_loss_higher(method):
    complete, ablated = run_phase(ALL_METHODS)[0], run_phase(ALL_METHODS - {method})[0]
    batch = complete.teacher(create_sampler(NEW_IMAGES + OLD_IMAGES).sample_batch(16, seed=0))

    def compute_loss(model):
        (decoded,) = model.decode(batch.images, [model.base], TOY_CONFIG.queries)
        matches = match_queries(decoded.logits, decoded.boxes, batch.targets, one_to_many=False)
        if method is Method.hierarchy:
            return HierarchyLoss(ALL_CLASSES, complete.model, 1)(batch, decoded, matches).item()
        return AnchorDistillation(model.base.decoder, 1)(batch, decoded, matches).item()

    assert compute_loss(complete.model) < compute_loss(ablated.model)


def test_train_phase_keeps_batch_norm_statistics():
    before, after = train_parent().state_dict(), run_phase(ALL_METHODS)[0].model.state_dict()
    assert all(torch.equal(tensor, after[name]) for name, tensor in before.items() if "running" in name)


def test_train_phase_keeps_leaf_prototypes_of_earlier_phase():
    parent = copy.deepcopy(train_parent())
    HierarchyLoss(OLD_CLASSES, parent, 1)
    student = create_student(parent, ALL_CLASSES, {2, 3})
    train_phase(student, NEW_IMAGES, [], PhaseConfig(PREPROCESSING, {Method.hierarchy}, Budget(0, 2), hardware=CPU))
    frame = student.model.base.projection
    assert torch.equal(frame[:2], parent.base.projection)
    torch.testing.assert_close(frame @ frame.T, torch.eye(4))


def test_train_phase_with_branch_changes_no_parent_weight():
    student, _ = run_phase(frozenset({Method.pseudo_labels}), branch=True)
    weights = student.model.state_dict()
    assert all(torch.equal(tensor, weights[name]) for name, tensor in train_parent().state_dict().items())
    assert [(info.taught, info.output) for info in student.classes] == [(False, 0), (False, 1), (True, 2), (True, 3)]


def test_create_student_after_branch_keeps_classifier_rows_of_branch():
    branched, _ = run_phase(frozenset({Method.pseudo_labels}), branch=True)
    student = create_student(branched.model, branched.classes, {0})
    assert student.model.branch is None
    assert [(info.taught, info.output) for info in student.classes] == [(False, output) for output in range(4)]
    for name in ("selector.class_head.weight", "layers.1.class_head.weight", "layers.1.class_head.bias"):
        base, branch = (head.decoder.get_parameter(name) for head in branched.model.heads)
        assert torch.equal(student.model.base.decoder.get_parameter(name), torch.cat((base, branch[2:])))


def test_train_phase_with_prior_queries_on_model_without_prototypes_raises():
    student = create_student(train_parent(), ALL_CLASSES, {2, 3})
    with pytest.raises(RtiodError, match="train --prior-queries"):
        train_phase(student, NEW_IMAGES, [], PhaseConfig(PREPROCESSING, {Method.prior_queries}, Budget(0, 1)))


def test_imprint_classifier_separates_new_classes_and_keeps_old_rows():
    model = create_student(train_parent(), ALL_CLASSES, {2, 3}).model.requires_grad_(False)
    classifier = model.base.decoder.layers[-1].class_head
    old_rows = classifier.weight[:2].clone()
    imprint_classifier(model, 2, NEW_IMAGES, PREPROCESSING)
    objects = list(extract_object_queries(model, NEW_IMAGES, {2, 3}, PREPROCESSING))
    means = torch.stack([sum(queries[-1] for label, queries in objects if label == own) / 4 for own in (2, 3)])
    offsets = classifier.weight[2:] - old_rows.mean(0)
    assert torch.cosine_similarity(offsets, means - means.mean(0)).tolist() == pytest.approx([1, 1], abs=1e-4)
    assert classifier(means)[:, 2:].argmax(1).tolist() == [0, 1]
    assert torch.equal(classifier.weight[:2], old_rows)


def test_create_student_gives_excluded_class_no_output():
    student = create_student(DetectionModel(TOY_CONFIG, PREPROCESSING, 2), ALL_CLASSES, {3}, excluded={2})
    assert [info.output for info in student.classes] == [0, 1, None, 2]


def create_confused_student():
    """Return a student that gives each object of old class k the new class k + 2 as well."""
    student = create_student(train_parent(), ALL_CLASSES, {2, 3})
    for tensor in student.model.base.decoder.layers[-1].class_head.state_dict().values():
        tensor[2:] = tensor[:2]
    return student


def test_mine_skips_unlabelled_objects_that_teacher_detects(monkeypatch):
    """Only the teacher knows that the student's false positives are real objects."""
    monkeypatch.setattr("rtiod.continual.methods.hard_negatives._MIN_SCORE", 0.31)
    student = create_confused_student()

    def count_images_with_negatives(student):
        negatives = HardNegatives(NEW_IMAGES, [])
        negatives.mine(student, PREPROCESSING, Budget(0, 8), time.monotonic)
        return len(negatives.create_pool().images)

    assert count_images_with_negatives(replace(student, teacher=None)) >= 4
    assert count_images_with_negatives(student) == 0
