import numpy as np
import pytest
import torch

from rtiod.data.dataset import LabelledImage
from rtiod.data.mosaic import ObjectPool
from rtiod.models.boxes import xyxy_from_cxcywh
from rtiod.training.device_sampler import DeviceSampler
from toy_training import PREPROCESSING, SIDE, draw_squares


def sample_batch(images, seed=0, flip=False, size=8):
    return DeviceSampler([ObjectPool(images)], PREPROCESSING, torch.device("cpu"), flip).sample_batch(size, seed)


@pytest.mark.parametrize(("seed", "flip"), [(0, False), (1, True), (2, True)])
def test_sample_batch_keeps_boxes_on_their_objects(seed, flip):
    squares = draw_squares([0, 1, 2], seed)
    doubled = LabelledImage.from_array(squares.read().repeat(2, 0).repeat(2, 1), 2 * squares.xyxy, squares.labels)
    images, targets, *_ = sample_batch([doubled], seed, flip)
    assert (targets.confidences.diff() <= 0).all()
    for image, boxes, labels, present in zip(images, targets.boxes, targets.labels, targets.present, strict=True):
        for box, label in zip(xyxy_from_cxcywh(boxes[present]) * SIDE, labels[present], strict=True):
            rows, columns = torch.nonzero(2 * image[..., label].int() - image.int().sum(-1) > 40).T.numpy()
            assert box.tolist() == pytest.approx(
                [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1], abs=1.5
            )


@pytest.mark.parametrize(("flip", "expected"), [(False, {True}), (True, {True, False})])
def test_sample_batch_flips_only_on_request(flip, expected):
    image = LabelledImage.from_array(np.zeros((SIDE, SIDE, 3), np.uint8), [(40, 50, 60, 70), (70, 50, 90, 70)], [0, 1])
    boxes = sample_batch([image], flip=flip).targets.boxes
    assert set((boxes[:, 0, 0] < boxes[:, 1, 0]).tolist()) == expected


def test_sample_batch_includes_images_without_objects_and_crowd_regions():
    targets = sample_batch([draw_squares([0, -1], 0), draw_squares([], 1)], size=64).targets
    assert 0 < (~targets.present.any(1)).sum() < 32
    assert (targets.ignored[targets.present.any(1), 0, 2] > 0).all()
