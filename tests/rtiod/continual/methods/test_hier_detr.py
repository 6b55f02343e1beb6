"""Hier-DETR's prototype tree and Eq. 4 against direct transcriptions."""

import math

import numpy as np
import pytest
import torch
from torch.nn import functional

from rtiod.continual.methods.hier_detr import (
    HierarchyLoss,
    build_prototype_levels,
    compute_proxy_nca_loss,
    extend_orthonormal_frame,
    pair_layers_with_levels,
)
from rtiod.data.class_tree import parse_parents
from rtiod.models.detector import DetectionModel
from rtiod.training.matcher import UNMATCHED
from rtiod_runtime.model_store.manifest import ClassInfo
from support import DATA, needs_data
from toy_training import PREPROCESSING, TOY_CONFIG, create_batch, create_view

TREE = [
    ClassInfo(name="30", parents=("round", "limit"), boxes=3),
    ClassInfo(name="50", parents=("round", "limit"), boxes=4),
    ClassInfo(name="no entry", parents=("round",), boxes=24),
    ClassInfo(name="stop", boxes=5),
]


def test_prototype_levels_are_normalized_means_scaled_by_counts():
    top, middle, leaves = build_prototype_levels(TREE)
    assert leaves.prototypes.tolist() == np.diag([3, 4, 24, 5]).tolist()
    np.testing.assert_allclose(middle.prototypes, [[4.2, 5.6, 0, 0], [0, 0, 24, 0], [0, 0, 0, 5]], rtol=1e-6)
    np.testing.assert_allclose(top.prototypes, [np.array([4.2, 5.6, 24, 0]) * 31 / 25, [0, 0, 0, 5]], rtol=1e-6)
    assert top.node_of_class.tolist() == [0, 0, 0, 1]


@needs_data
def test_prototype_levels_of_mtsd_are_orthogonal_as_in_theorem_3_1():
    names = (DATA / "mtsd-classes.txt").read_text().split()
    levels = build_prototype_levels(
        [ClassInfo(name=name, parents=parse_parents(name), boxes=len(name)) for name in names]
    )
    assert [len(levels[index].prototypes) for index in (0, -1)] == [len({name.split("--")[0] for name in names}), 400]
    for level in levels:
        gram = level.prototypes @ level.prototypes.T
        assert torch.equal(gram, gram.diag().diag())


def test_extend_orthonormal_frame_keeps_old_rows_and_exceeds_width_in_blocks():
    initial = torch.randn(20, 8, generator=torch.Generator().manual_seed(0))
    old = extend_orthonormal_frame(torch.zeros(5, 8), initial[:5])
    frame = extend_orthonormal_frame(functional.pad(old, (0, 0, 0, 15)), -initial)
    assert torch.equal(frame[:5], old)
    torch.testing.assert_close(old[0], functional.normalize(initial[0], dim=0))
    for block in frame.split(8):
        torch.testing.assert_close(block @ block.T, torch.eye(len(block)))


@pytest.mark.parametrize(
    ("layers", "levels", "expected"),
    [
        (3, 3, [(0, 0), (1, 1), (2, 2)]),
        (2, 3, [(0, 0), (0, 1), (1, 2)]),
        (6, 3, [(0, 0), (1, 0), (2, 0), (3, 1), (4, 1), (5, 2)]),
        (2, 1, [(0, 0), (1, 0)]),
        (1, 4, [(0, 3)]),
    ],
)
def test_pair_layers_with_levels_gives_coarse_levels_to_early_layers(layers, levels, expected):
    assert pair_layers_with_levels(layers, levels) == expected


def test_proxy_nca_loss_and_gradient_equal_eq_4_and_7():
    similarities = torch.tensor([2.0, 1, 0], requires_grad=True)
    loss = compute_proxy_nca_loss(similarities, torch.tensor(0))
    loss.backward()
    assert loss.item() == pytest.approx(-math.log(math.e**2 / (math.e + 1)))
    assert similarities.grad.tolist() == pytest.approx([-1, math.e / (math.e + 1), 1 / (math.e + 1)])


@torch.no_grad()
def test_hierarchy_loss_equals_eq_4_with_one_logit_scale_at_every_level():
    torch.manual_seed(0)
    model = DetectionModel(TOY_CONFIG.model_copy(update={"decoder_layers": 3}), PREPROCESSING, len(TREE))
    hierarchy = HierarchyLoss(TREE, model, weight=0.1)
    batch = create_batch([create_view([[0.1, 0.1, 0.3, 0.3], [0.5, 0.5, 0.7, 0.7]], [1, 3])])
    (decoded,) = model.decode(batch.images, [model.base], 3)
    expected = 0
    for queries, (prototypes, node_of_class) in zip(decoded.queries, build_prototype_levels(TREE), strict=True):
        for query, label in ((queries[0, 2], 1), (queries[0, 0], 3)):
            terms = (8 * functional.cosine_similarity(query[None], prototypes @ model.base.projection)).exp().tolist()
            expected -= math.log(terms.pop(node_of_class[label]) / sum(terms))
    matches = torch.tensor([1, UNMATCHED, 0]).expand(3, 1, 3)
    assert hierarchy(batch, decoded, matches).item() == pytest.approx(0.1 * expected / 4, rel=1e-4)
