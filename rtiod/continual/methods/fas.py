"""FAS (Focus, Align, and Sustain): deterministic anchor distillation, Eq. 9-10.

Eq. 7-8 are in rtiod/models/query_selection.py, and Eq. 11-12 in rtiod/continual/replay/manifold.py.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.models.boxes import gather_rows
from rtiod.models.decoder import Decoded, Decoder
from rtiod.training.batches import Batch

OUTPUT_WEIGHT = 1.0  # the paper's λ


def compute_kl_divergence(teacher: Tensor, student: Tensor) -> Tensor:
    """Return the mean KL(teacher ‖ student) of logits [B, Q, classes], with a softmax over the teacher's classes."""
    logits = torch.stack((student[..., : teacher.shape[-1]].float(), teacher.float())).flatten(1, -2)
    if logits.shape[-1] == 1:  # class-agnostic: object against background
        logits = functional.pad(logits, (0, 1))
    student, teacher = logits.log_softmax(-1)
    return functional.kl_div(student, teacher, log_target=True, reduction="batchmean")


class AnchorDistillation(nn.Module):
    """The student's `decoder` decodes the teacher's anchors, so that their queries correspond without matching."""

    def __init__(self, decoder: Decoder, weight: float) -> None:
        super().__init__()
        self._weight = weight
        self.decoder = decoder

    def forward(self, batch: Batch, decoded: Decoded, _matches: Tensor) -> Tensor:
        teacher = batch.teacher_output
        assert teacher is not None
        token_logits = gather_rows(decoded.memory.tokens.logits, teacher.token_indices)
        logits = self.decoder(decoded.memory, teacher.token_indices).logits[-1]
        input_loss = compute_kl_divergence(teacher.token_logits, token_logits)  # Eq. 9
        output_loss = compute_kl_divergence(teacher.logits, logits)  # Eq. 10
        return self._weight * (input_loss + OUTPUT_WEIGHT * output_loss)
