import pytest
import torch

from rtiod.models.boxes import xyxy_from_cxcywh
from rtiod.models.config import PRESETS
from rtiod.training.denoising import Denoiser, add_label_noise, shift_corners
from rtiod.training.matcher import UNMATCHED
from toy_training import create_batch, create_view


def test_denoiser_for_r18_builds_100_positive_and_100_negative_queries():
    batch = create_batch([create_view([[0.1, 0.1, 0.3, 0.3], [0.5, 0.5, 0.7, 0.7]], [0, 1]), create_view([], [])])
    queries, assignments, weights = Denoiser(PRESETS["r18"], classes=3)(batch)
    assert assignments.tolist() == [[0, 1] * 50 + [UNMATCHED] * 100, [UNMATCHED] * 200]
    assert queries.groups[0].tolist() == [slot // 2 for slot in range(100)] * 2
    assert weights[0].item() == pytest.approx(1 / 50)
    assert queries.label_embeddings.shape == (2, 200, 256)


@pytest.mark.parametrize(("negative", "low", "high"), [(False, 0, 1), (True, 1, 2)])
def test_shift_corners_moves_edges_within_dino_range(negative, low, high):
    boxes = torch.tensor([0.5, 0.5, 0.2, 0.1]).expand(1, 500, 4)
    torch.manual_seed(0)
    shifted = shift_corners(boxes, negative)
    # Inverted boxes are reordered, so compare the boxes that kept or gained size.
    grown = (xyxy_from_cxcywh(shifted) - xyxy_from_cxcywh(boxes))[(shifted[..., 2:] >= boxes[..., 2:]).all(-1)]
    half_sizes = grown.abs() / torch.tensor([0.1, 0.05, 0.1, 0.05])
    assert (half_sizes.min().item(), half_sizes.max().item()) == pytest.approx((low, high), abs=0.05)


def test_add_label_noise_replaces_a_quarter_of_labels():
    torch.manual_seed(0)
    noised = add_label_noise(torch.zeros(20_000, dtype=torch.long), 1000)
    assert (noised != 0).float().mean().item() == pytest.approx(0.25, abs=0.01)
