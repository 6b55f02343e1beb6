"""Non-maximum suppression in matrix form, which both runs in NumPy and traces to a static graph."""

from rtiod_runtime.inference.arrays import NUMPY, Array, ArrayLibrary

# Cluster-NMS (Zheng et al. 2020) converges to greedy NMS. After an odd count it keeps a subset of greedy NMS's boxes.
_ITERATION_COUNT = 3


def compute_nms_mask(xyxy: Array, max_iou: Array | float, arrays: ArrayLibrary = NUMPY) -> Array:
    """Return the mask [N] of the boxes to keep. `xyxy` [N, 4] is in descending order of score.

    `max_iou` is a scalar, or a limit [N, N] for each pair; a limit of 1 exempts the pair.
    """
    rank = arrays.xp.arange(xyxy.shape[0])
    suppresses = (arrays.pairwise_iou(xyxy, xyxy) > max_iou) & (rank[None] < rank[:, None])
    is_kept = rank >= 0
    for _ in range(_ITERATION_COUNT):
        is_kept = ~(suppresses & is_kept).any(1)
    return is_kept
