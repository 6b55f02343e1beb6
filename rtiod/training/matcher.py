"""Hungarian matching of queries to targets."""

from collections.abc import Callable

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor

from rtiod.models.boxes import compute_generalized_iou, pairwise_iou, xyxy_from_cxcywh
from rtiod.models.query_selection import NMS_IOU
from rtiod.training.batches import Targets
from rtiod.training.compilation import mark_compilable

UNMATCHED = -1
# Maps costs [L, B, Q, T] and the mask [B, T] of present targets to the target index of each query [L, B, Q].
AssignmentSolver = Callable[[Tensor, Tensor], Tensor]


def compute_box_loss(boxes: Tensor, expected: Tensor) -> Tensor:
    """Return the GIoU and L1 loss [...] of cxcywh boxes. L1 is relative to the `expected` size."""
    relative = (boxes - expected).abs() / expected[..., 2:].tile(2)
    giou = compute_generalized_iou(xyxy_from_cxcywh(boxes), xyxy_from_cxcywh(expected))
    return 2 * (1 - giou) + relative.log1p().sum(-1)


def solve_on_host(costs: Tensor, present: Tensor) -> Tensor:
    """The `AssignmentSolver` of SciPy. It is the only host synchronization in a training step."""
    arrays = costs.masked_fill(~present[:, None], torch.inf).cpu().numpy()  # one transfer also marks the padding
    solution = np.full(arrays.shape[:3], UNMATCHED)
    for image in range(arrays.shape[1]):
        columns = np.flatnonzero(np.isfinite(arrays[0, image, 0]))
        for layer, layer_costs in enumerate(arrays[:, image][..., columns]):
            queries, objects = linear_sum_assignment(layer_costs)
            solution[layer, image, queries] = columns[objects]
    return torch.from_numpy(solution).to(costs.device, non_blocking=True)


@mark_compilable
def _compute_costs(logits: Tensor, boxes: Tensor, targets: Targets) -> Tensor:
    scores = logits.gather(-1, targets.labels[:, None].expand(*logits.shape[:3], -1)).float().sigmoid()
    costs = (compute_box_loss(boxes.unsqueeze(-2), targets.boxes[:, None]) - 2 * scores) * targets.confidences[:, None]
    return costs.nan_to_num(0, 0, 0)  # NaN would crash the solver before the trainer's finiteness check


@torch.no_grad()
def match_queries(
    logits: Tensor, boxes: Tensor, targets: Targets, one_to_many: bool, solve: AssignmentSolver = solve_on_host
) -> Tensor:
    """Return the target index, or UNMATCHED, [L, B, Q] for `logits` [L, B, Q, classes] and `boxes` [L, B, Q, 4].

    With `one_to_many`, for models with NMS, every other query that overlaps a target is assigned to it too.
    """
    assignments = solve(_compute_costs(logits.detach(), boxes.detach(), targets), targets.present)
    if not one_to_many:
        return assignments
    ious = pairwise_iou(xyxy_from_cxcywh(boxes), xyxy_from_cxcywh(targets.boxes)) * targets.present[:, None]
    best_iou, best_target = ious.max(-1)
    return torch.where((assignments == UNMATCHED) & (best_iou > NMS_IOU), best_target, assignments)
