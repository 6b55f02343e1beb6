"""FAS Eq. 7-10 against direct transcriptions."""

import copy
import math

import numpy as np
import pytest
import torch
from scipy.spatial.distance import cdist
from scipy.special import rel_entr, softmax

from rtiod.continual.methods.fas import AnchorDistillation, compute_kl_divergence
from rtiod.continual.teacher import Teacher
from rtiod.models.box_coder import AbsoluteBoxCoder
from rtiod.models.detector import DetectionModel
from rtiod.models.query_selection import PRIOR_LOGIT, PrototypeHead, QuerySelector
from rtiod.models.weights import copy_weights
from toy_training import PREPROCESSING, TOY_CONFIG, create_batch, create_view

CONFIG = TOY_CONFIG.model_copy(update={"base_prototypes": True, "branch_prototypes": True})


@pytest.fixture(autouse=True)
def seeded_inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def test_select_with_prototypes_equals_eq_7_and_8():
    selector = QuerySelector(TOY_CONFIG, classes=7, prototypes=True)
    tokens = selector([torch.randn(1, 32, side, side) for side in (8, 4, 2)], AbsoluteBoxCoder())
    saliency = (1 - cdist(tokens.features[0], selector.class_head.weight, "cosine")).max(1)
    selected = selector.select(tokens, 10, AbsoluteBoxCoder()).token_indices
    assert selected[0].tolist() == np.argsort(-saliency)[:10].tolist()


def test_prototype_head_with_zero_feature_has_finite_output_and_gradient():
    with torch.enable_grad():
        features = torch.zeros(1, 8, requires_grad=True)
        logits = PrototypeHead(8, 2)(features)
        logits.sum().backward()
    assert logits[0].tolist() == pytest.approx([PRIOR_LOGIT] * 2)
    assert features.grad.isfinite().all()


def test_anchor_distillation_equals_eq_9_plus_eq_10():
    """The student has a new class and other weights, so its own choice of tokens differs from the teacher's."""
    teacher, student = (DetectionModel(CONFIG, PREPROCESSING, count).train() for count in (3, 4))
    batch = create_batch([create_view([], [])] * 2)
    batch = Teacher(teacher)(batch)
    (old,), (new,) = (model.decode(batch.images, [model.base], CONFIG.queries) for model in (teacher, student))
    anchors = old.token_indices
    assert not torch.equal(anchors, new.token_indices)

    def compute_similarities(model, decoded):
        features = np.concatenate([decoded.memory.tokens.features[image, anchors[image]] for image in range(2)])
        return 1 - cdist(features, model.base.decoder.selector.class_head.weight[:3], "cosine")

    z_old, z_new = compute_similarities(teacher, old), compute_similarities(student, new)
    input_loss = rel_entr(softmax(z_old / 0.1, -1), softmax(z_new / 0.1, -1)).sum(-1).mean()
    y_old, y_new = old.logits[-1].numpy(), student.base.decoder(new.memory, anchors).logits[-1, ..., :3].numpy()
    output_loss = rel_entr(softmax(y_old, -1), softmax(y_new, -1)).sum(-1).mean()
    assert min(input_loss, output_loss) > 0.01
    loss = AnchorDistillation(student.base.decoder, weight=3)(batch, new, None)
    assert loss.item() == pytest.approx(3 * (input_loss + output_loss), rel=1e-4)


def test_kl_divergence_with_one_column_compares_object_against_background():
    divergence = compute_kl_divergence(torch.tensor([[[0.8]]]).logit(), torch.tensor([[[0.5]]]).logit())
    assert divergence.item() == pytest.approx(0.8 * math.log(1.6) + 0.2 * math.log(0.4), rel=1e-5)


def test_teacher_with_branch_takes_only_branch_classes_from_it():
    model = DetectionModel(CONFIG, PREPROCESSING, 2)
    copy_weights(model.base, model.add_branch(3))
    changed = copy.deepcopy(model)
    changed.branch.decoder.layers[-1].class_head.bias += 5
    batch = create_batch([create_view([], [])])
    before, after = (Teacher(each, {2})(batch).teacher_output.logits for each in (model, changed))
    assert (after - before).mean((0, 1)).tolist() == pytest.approx([0, 0, 5], abs=1e-4)
