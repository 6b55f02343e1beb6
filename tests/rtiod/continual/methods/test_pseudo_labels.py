import pytest
import torch

from rtiod.continual.methods.pseudo_labels import PseudoLabeler
from rtiod.data.dataset import BACKGROUND
from rtiod.models.boxes import cxcywh_from_xyxy
from rtiod.training.batches import TeacherOutput
from toy_training import create_batch, create_view

DETECTIONS = [
    (0.95, 0, (0, 0, 10, 10)),  # on the labelled object
    (0.9, 1, (20, 20, 30, 30)),
    (0.85, 2, (20, 20, 30, 30)),  # a duplicate
    (0.8, 3, (0, 0, 10, 20)),  # at IoU 0.5 with the labelled object
    (0.75, 6, (90, 0, 100, 10)),  # on a hard negative
    (0.7, 9, (80, 80, 90, 90)),  # of a class that the data labels
    (0.4, 4, (40, 40, 50, 50)),
    (0.1, 5, (60, 60, 70, 70)),
]


@pytest.mark.parametrize(
    ("top_ten", "expected", "ignored_centers"),
    [(False, {9: 1, 1: 1}, [0.45]), (True, {9: 1, 1: 0.9, 3: 0.8, 4: 0.4, 5: 0.1}, [])],
)
def test_pseudo_labeler_appends_thresholded_or_soft_labels(top_ten, expected, ignored_centers):
    batch = create_batch([create_view([(0, 0, 0.1, 0.1), (0.9, 0, 1, 0.1)], [9, BACKGROUND])])
    scores, labels, xyxy = map(torch.tensor, zip(*DETECTIONS, strict=True))
    logits = (torch.eye(10)[labels] * scores[:, None]).logit()
    output = TeacherOutput(None, None, logits[None], cxcywh_from_xyxy(xyxy / 100)[None])
    targets = PseudoLabeler(10, {9}, top_ten)(batch._replace(teacher_output=output)).targets
    assert targets.labels[targets.present].tolist() == list(expected)
    assert targets.confidences[targets.present].tolist() == pytest.approx(list(expected.values()))
    assert targets.ignored[targets.ignored[..., 2] > 0][:, 0].tolist() == pytest.approx(ignored_centers)
