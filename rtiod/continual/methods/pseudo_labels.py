"""Pseudo-labels: new images rarely label the old classes, whose objects would otherwise train as background."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from rtiod.models.boxes import compute_nms_mask, gather_rows, pairwise_iou, xyxy_from_cxcywh
from rtiod.training.batches import Batch, Targets

OBJECT_SCORE = 0.6
IGNORE_SCORE = 0.3  # from here to OBJECT_SCORE, a detection is neither an object nor background
_MAX_GROUND_TRUTH_IOU = 0.4
_CL_DETR_COUNT, _CL_DETR_IOU = 10, 0.7
_MAX_COUNT = 64


class PseudoLabeler(nn.Module):
    """Appends the teacher's detections to a batch's targets, except for the outputs that the data labels.

    By default, detections are thresholded. With `top_ten`, it is CL-DETR's detector knowledge distillation: the ten
    highest-scoring detections become soft labels, which keep the teacher's score.
    """

    unlabelled: Tensor

    def __init__(self, teacher_classes: int, labelled_outputs: Collection[int], top_ten: bool) -> None:
        super().__init__()
        self._top_ten = top_ten
        mask = [output not in labelled_outputs for output in range(teacher_classes)]
        self.register_buffer("unlabelled", torch.tensor(mask))

    @torch.no_grad()
    def forward(self, batch: Batch) -> Batch:
        teacher, targets = batch.teacher_output, batch.targets
        assert teacher is not None
        scores, labels = (teacher.logits.float().sigmoid() * self.unlabelled).max(-1)
        xyxy = xyxy_from_cxcywh(teacher.boxes)
        scores = scores * (1 - compute_nms_mask(xyxy, scores, _CL_DETR_IOU))
        scores, indices = scores.topk(min(_CL_DETR_COUNT if self._top_ten else _MAX_COUNT, scores.shape[1]))
        boxes, labels = gather_rows(teacher.boxes, indices), labels.gather(1, indices)
        # Hard negatives are among the targets' boxes, so they suppress a detection too.
        ious = pairwise_iou(xyxy_from_cxcywh(boxes), xyxy_from_cxcywh(targets.boxes)).amax(-1)
        confidences = scores * (ious < (_CL_DETR_IOU if self._top_ten else _MAX_GROUND_TRUTH_IOU))
        ignored = boxes[:, :0]
        if not self._top_ten:
            uncertain = (confidences >= IGNORE_SCORE) & (confidences < OBJECT_SCORE)
            ignored = boxes * uncertain.unsqueeze(-1)
            confidences = (confidences >= OBJECT_SCORE).float()
        boxes = torch.cat((boxes[..., :2], boxes[..., 2:].clamp(min=1e-3)), -1)  # the L1 loss divides by the size
        pairs = zip(targets, (boxes, labels, confidences, ignored), strict=True)
        return batch._replace(targets=Targets(*(torch.cat(pair, 1) for pair in pairs)))
