"""The padded, batched loss against a direct transcription that handles one query at a time."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from torch.nn import functional

from rtiod.data.dataset import BACKGROUND
from rtiod.data.views import IGNORE
from rtiod.models.box_coder import compute_anchor_distances
from rtiod.models.boxes import compute_area, compute_intersection, compute_iou, cxcywh_from_xyxy, xyxy_from_cxcywh
from rtiod.models.detector import DetectionModel
from rtiod.training.batches import Targets
from rtiod.training.criterion import compute_class_loss, compute_detection_loss, compute_query_loss
from rtiod.training.denoising import Denoiser
from rtiod.training.matcher import UNMATCHED, compute_box_loss, match_queries
from toy_training import PREPROCESSING, SIDE, TOY_CONFIG, create_batch, create_view

QUERIES, CLASS_COUNT = 9, 3


@pytest.mark.parametrize(
    ("one_to_many", "expected"), [(False, [1, UNMATCHED, UNMATCHED, 0]), (True, [1, UNMATCHED, 0, 0])]
)
def test_match_queries_assigns_closest_query_and_skips_padding(one_to_many, expected):
    objects = create_view([[0.15, 0.15, 0.25, 0.25], [0.6, 0.6, 0.8, 0.8]], [0, 1])
    targets = Targets.from_views([objects, create_view([0.4, 0.4, 0.6, 0.6], [BACKGROUND])])
    boxes = torch.tensor([[0.7, 0.7, 0.2, 0.2], [0.5, 0.5, 0.1, 0.1], [0.21, 0.2, 0.1, 0.1], [0.2, 0.2, 0.1, 0.1]])
    (matches,) = match_queries(torch.zeros(1, 2, 4, 2), boxes.expand(1, 2, 4, 4), targets, one_to_many)
    assert matches.tolist() == [expected, [UNMATCHED] * 4]


def test_class_loss_of_positive_negative_and_ignored_query_equals_formula():
    logits = torch.tensor([[0.8], [0.25], [0.9]]).logit()
    positive, counted = torch.tensor([True, False, False]), torch.tensor([True, True, False])
    losses = compute_class_loss(logits, positive, torch.zeros(3), torch.full((3,), 0.512), counted)
    expected = [-0.512 * math.log(0.8) - 0.488 * math.log(0.2), -0.125 * math.log(0.75), 0]
    assert losses.tolist() == pytest.approx(expected)


@pytest.mark.parametrize(("require_overlap", "is_regressed"), [(False, True), (True, False)])
def test_query_loss_at_zero_iou_regresses_box_only_for_rtdetr(require_overlap, is_regressed):
    targets = Targets.from_views([create_view([0.6, 0.6, 0.8, 0.8], [0])])
    boxes = torch.tensor([[[0.2, 0.2, 0.1, 0.1]]], requires_grad=True)
    compute_query_loss(torch.zeros(1, 1, 2), boxes, torch.tensor([[0]]), targets, require_overlap).sum().backward()
    assert bool((boxes.grad[..., :2] < 0).all()) == is_regressed


def test_query_loss_of_soft_label_is_stationary_at_its_confidence():
    targets = Targets.from_views([create_view([0.6, 0.6, 0.8, 0.8], [0])])._replace(confidences=torch.tensor([[0.3]]))
    logits = torch.tensor([[[0.3]]]).logit().requires_grad_()
    compute_query_loss(logits, targets.boxes, torch.tensor([[0]]), targets, False).sum().backward()
    assert logits.grad.item() == pytest.approx(0, abs=1e-5)


class ReferenceLoss:
    """One image's loss, without padding."""

    def __init__(self, view, uses_nms):
        boxes = cxcywh_from_xyxy(torch.tensor(view.xyxy / SIDE).float())
        self.boxes, self.ignored = boxes[view.labels != IGNORE], xyxy_from_cxcywh(boxes[view.labels == IGNORE])
        self.labels, self.uses_nms = view.labels[view.labels != IGNORE].tolist(), uses_nms

    def compute_iou(self, box, index):
        return compute_iou(xyxy_from_cxcywh(box.detach()), xyxy_from_cxcywh(self.boxes[index]))

    def compute_negatives(self, logits, box):
        xyxy = xyxy_from_cxcywh(box.detach())
        is_inside = compute_intersection(xyxy, self.ignored) > 0.5 * compute_area(xyxy)
        is_ignored = (is_inside | (compute_iou(xyxy, self.ignored) > 0.25)).any()
        return logits.detach().sigmoid() ** 1.5 * functional.softplus(logits) * ~is_ignored

    def compute_positive(self, logits, label, box, index, negatives):
        loss = functional.binary_cross_entropy_with_logits(logits[label], self.compute_iou(box, index) ** 1.5)
        return loss + negatives[:label].sum() + negatives[label + 1 :].sum() + compute_box_loss(box, self.boxes[index])

    def match_queries(self, logits, boxes):
        cost = compute_box_loss(boxes[:, None], self.boxes) - 2 * logits.sigmoid()[:, self.labels]
        matches = dict(zip(*linear_sum_assignment(cost.detach()), strict=True))
        for query, box in enumerate(boxes if self.uses_nms and self.labels else ()):
            iou, index = self.compute_iou(box, slice(None)).max(0)
            if iou > 0.5:
                matches.setdefault(query, int(index))
        return matches

    def compute_query_loss(self, logits, box, index):
        if index is None or (self.uses_nms and self.compute_iou(box, index) == 0):
            return self.compute_negatives(logits, box).sum()
        label, negatives = self.labels[index], logits.detach().sigmoid() ** 1.5 * functional.softplus(logits)
        cross_entropy = -logits.log_softmax(0)[label] * self.compute_iou(box, index)
        return self.compute_positive(logits, label, box, index, negatives) + cross_entropy

    def compute_layer_loss(self, logits, boxes):
        """Four positive denoising queries follow the selected ones, and in RT-DETR four negatives follow those."""
        matches, count = self.match_queries(logits[:QUERIES], boxes[:QUERIES]), len(self.labels)
        matches |= {QUERIES + slot: slot % count for slot in range(4 * bool(count))}
        losses = [self.compute_query_loss(logits[n], boxes[n], matches.get(n)) for n in range(len(logits))]
        return sum(losses[:QUERIES]) + sum(losses[QUERIES:]) / max(1, 4 / max(1, count))

    def compute_token_loss(self, logits, anchors, boxes):
        nearest = compute_anchor_distances(self.boxes, anchors).topk(4, largest=False)
        claims = [
            (distance, token, index)
            for index in range(len(self.boxes))
            for distance, token in zip(nearest.values[index].tolist(), nearest.indices[index].tolist(), strict=True)
        ]
        owners = {token: index for _, token, index in sorted(claims, reverse=True)}
        total = 0
        for token, anchor in enumerate(anchors):
            negatives = self.compute_negatives(logits[token], anchor)
            if token in owners:
                label = min(self.labels[owners[token]], len(negatives) - 1)
                total += self.compute_positive(logits[token], label, boxes[token], owners[token], negatives)
            else:
                total += negatives.sum()
        return total / 2


def compute_reference_loss(views, decoder, decoded):
    tokens = decoded.memory.tokens
    all_tokens = torch.arange(tokens.logits.shape[1]).expand(len(views), -1)
    proposals = decoder.selector.predict_boxes(tokens, all_tokens, decoded.memory.coder)
    total = 0
    for image, view in enumerate(views):
        reference = ReferenceLoss(view, decoder.family != "rtdetr")
        total += reference.compute_token_loss(tokens.logits[image], tokens.anchors[image], proposals[image])
        total += sum(map(reference.compute_layer_loss, decoded.logits[:, image], decoded.boxes[:, image]))
    return total / max(4 * len(views), sum((view.labels != IGNORE).sum() for view in views))


@pytest.mark.parametrize("foveated", [False, True])
@settings(max_examples=4)
@given(counts=st.lists(st.integers(0, 14), min_size=2, max_size=2), seed=st.integers(0, 99))
def test_detection_loss_and_gradient_equal_reference(foveated, counts, seed):
    torch.manual_seed(0)
    model = DetectionModel(TOY_CONFIG.model_copy(update={"foveated": foveated}), PREPROCESSING, CLASS_COUNT)
    rng, views, decoder = np.random.default_rng(seed), [], model.base.decoder
    for count in counts:
        corners = rng.uniform(0, 0.6, (count, 2))
        xyxy = np.hstack((corners, corners + rng.uniform(0.1, 0.4, (count, 2))))
        views.append(create_view(xyxy, rng.integers(IGNORE, CLASS_COUNT, count)))
    batch = create_batch(views, seed)
    denoising = Denoiser(model.config, CLASS_COUNT)(batch)
    (decoded,) = model.decode(batch.images, [model.base], QUERIES, denoising.queries)
    matches = match_queries(decoded.logits[:, :, :QUERIES], decoded.boxes[:, :, :QUERIES], batch.targets, foveated)
    losses = (
        compute_detection_loss(decoder, decoded, batch.targets, matches, denoising),
        compute_reference_loss(views, decoder, decoded),
    )
    torch.testing.assert_close(*losses, rtol=1e-4, atol=1e-6)
    parameters = list(decoder.parameters())
    gradients = [torch.autograd.grad(loss, parameters, retain_graph=True, materialize_grads=True) for loss in losses]
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-4)
