"""Box operations. They broadcast over leading dimensions; the last dimension holds the four coordinates."""

import torch
from torch import Tensor

_EPSILON = 1e-12


def xyxy_from_cxcywh(boxes: Tensor) -> Tensor:
    center, half_size = boxes[..., :2], boxes[..., 2:] * 0.5
    return torch.cat((center - half_size, center + half_size), -1)


def cxcywh_from_xyxy(boxes: Tensor) -> Tensor:
    low, high = boxes[..., :2], boxes[..., 2:]
    return torch.cat(((low + high) * 0.5, high - low), -1)


def compute_area(xyxy: Tensor) -> Tensor:
    return (xyxy[..., 2] - xyxy[..., 0]) * (xyxy[..., 3] - xyxy[..., 1])


def compute_intersection(a: Tensor, b: Tensor) -> Tensor:
    """Return the intersection area of xyxy boxes."""
    width = torch.minimum(a[..., 2], b[..., 2]) - torch.maximum(a[..., 0], b[..., 0])
    height = torch.minimum(a[..., 3], b[..., 3]) - torch.maximum(a[..., 1], b[..., 1])
    return width.relu() * height.relu()


def compute_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the intersection over union of xyxy boxes."""
    intersection = compute_intersection(a, b)
    return intersection / (compute_area(a) + compute_area(b) - intersection + _EPSILON)


def compute_generalized_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the GIoU of xyxy boxes: their IoU minus the fraction of the enclosing box that neither covers."""
    (a_low, a_high), (b_low, b_high) = a.split(2, -1), b.split(2, -1)
    intersection = _multiply_sides((a_high.minimum(b_high) - a_low.maximum(b_low)).relu())
    enclosing = _multiply_sides(a_high.maximum(b_high) - a_low.minimum(b_low))
    union = _multiply_sides(a_high - a_low) + _multiply_sides(b_high - b_low) - intersection
    return intersection / (union + _EPSILON) - (enclosing - union) / (enclosing + _EPSILON)


def _multiply_sides(sizes: Tensor) -> Tensor:
    """Equals `sizes.prod(-1)`, whose backward pass synchronizes with the host."""
    width, height = sizes.unbind(-1)
    return width * height


def pairwise_iou(a: Tensor, b: Tensor) -> Tensor:
    """Return the IoU [..., A, B] of the xyxy boxes `a` [..., A, 4] and `b` [..., B, 4]."""
    return compute_iou(a.unsqueeze(-2), b.unsqueeze(-3))


def compute_nms_mask(xyxy: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """Fast NMS: return 1 for each box [..., N] whose IoU with a higher-scoring box exceeds `iou_threshold`, else 0."""
    order = torch.arange(scores.shape[-1], device=scores.device)
    own, other = scores.unsqueeze(-1), scores.unsqueeze(-2)
    # INT8 features make exact ties likely. The lower index wins them.
    outranked = (other > own) | ((other == own) & (order[None, :] < order[:, None]))
    return ((pairwise_iou(xyxy, xyxy) > iou_threshold) & outranked).to(scores.dtype).amax(-1)


def gather_rows(values: Tensor, indices: Tensor) -> Tensor:
    """Return the rows `indices` [B, K] of `values` [B, N, D], as [B, K, D]."""
    return values.gather(1, indices.unsqueeze(-1).expand(-1, -1, int(values.shape[-1])))


def create_constant(values: tuple[int, ...], device: torch.device) -> Tensor:
    """Fill a vector on `device` without a host-to-device copy, which a CUDA graph cannot capture."""
    return torch.stack([torch.full((), float(value), device=device) for value in values])
