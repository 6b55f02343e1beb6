"""The frozen model of the previous phase, as a batch transform that pseudo-labels and distillation share."""

from collections.abc import Collection

import torch
from torch import Tensor, nn

from rtiod.models.boxes import gather_rows
from rtiod.models.detector import DetectionModel
from rtiod.training.auto_config import count_training_queries
from rtiod.training.batches import Batch, TeacherOutput


class Teacher(nn.Module):
    """The model's branch predicts the classes at `branch_outputs`, and its base head all others."""

    from_base: Tensor

    def __init__(self, model: DetectionModel, branch_outputs: Collection[int] = ()) -> None:
        super().__init__()
        self.model = model.eval()
        self.heads = model.heads if branch_outputs else [model.base]
        self.classes = self.heads[-1].classes
        self.register_buffer("from_base", torch.tensor([index not in branch_outputs for index in range(self.classes)]))

    @torch.no_grad()
    def forward(self, batch: Batch) -> Batch:
        query_count = count_training_queries(self.model.config, batch.objects_per_image)
        base, *branches = self.model.decode(batch.images, self.heads, query_count)
        indices, logits, boxes = base.token_indices, base.logits[-1], base.boxes[-1]
        for branch in branches:  # both heads decode the anchors of both
            indices = torch.cat((indices, branch.token_indices), 1)
            base, branch = (
                head.decoder(own.memory, indices) for head, own in zip(self.heads, (base, branch), strict=True)
            )
            base_logits = nn.functional.pad(base.logits[-1], (0, self.classes - base.logits.shape[-1]), value=-20)
            logits = torch.where(self.from_base, base_logits, branch.logits[-1])
            boxes = torch.where(self.from_base[logits.argmax(-1, keepdim=True)], base.boxes[-1], branch.boxes[-1])
        token_logits = gather_rows(base.memory.tokens.logits, indices)
        return batch._replace(teacher_output=TeacherOutput(indices, token_logits, logits, boxes))
