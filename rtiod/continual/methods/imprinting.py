"""Weight imprinting (Qi et al., 2018): a new class's classifier row starts from the mean query of its objects.

Random rows give large initial gradients, which damage the old classes.
"""

from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rtiod.data.dataset import LabelledImage
from rtiod.models.boxes import cxcywh_from_xyxy
from rtiod.models.decoder import DenoisingQueries
from rtiod.models.detector import DetectionModel
from rtiod_runtime.model_store.preprocessing import Preprocessing

_OBJECTS_PER_CLASS = 4
_MAX_IMAGES = 100


def extract_object_queries(
    model: DetectionModel, images: Sequence[LabelledImage], labels: Collection[int], preprocessing: Preprocessing
) -> Iterator[tuple[int, Tensor]]:
    """For a few objects of each of `labels`, yield the label and the queries [layers, D] decoded from its box."""
    remaining, image_count = Counter(dict.fromkeys(labels, _OBJECTS_PER_CLASS)), 0
    for image in images:
        if not remaining or image_count == _MAX_IMAGES:
            return
        objects = image.select_boxes(~image.crowd & np.isin(image.labels, list(remaining)))
        if not len(objects.labels):
            continue
        image_count += 1
        remaining -= Counter(objects.labels.tolist())
        scale = preprocessing.compute_scale(image.width, image.height) / (preprocessing.width, preprocessing.height)
        boxes = cxcywh_from_xyxy(torch.from_numpy(objects.xyxy * np.tile(scale, 2)).to(model.mean))[None]
        pixels = torch.from_numpy(preprocessing.prepare_input(image.read())).to(boxes.device)[None]
        queries = DenoisingQueries(boxes, boxes.new_zeros(boxes.shape[:2], dtype=torch.long))
        (decoded,) = model.decode(pixels, [model.newest_head], 1, queries)
        yield from zip(objects.labels.tolist(), torch.stack(decoded.queries, 2)[0, 1:], strict=True)


@torch.no_grad()
def imprint_classifier(
    model: DetectionModel, old_count: int, images: Sequence[LabelledImage], preprocessing: Preprocessing
) -> None:
    """Set the newest head's classifier rows from `old_count` on. The labels of `images` are head outputs."""
    head = model.eval().newest_head
    objects = list(extract_object_queries(model, images, range(old_count, head.classes), preprocessing))
    labels = np.array([label for label, _ in objects])
    if len(set(labels)) < 2 or old_count < 2:  # the offsets and their scale are both differences between classes
        return
    for layer, queries in zip(head.decoder.layers, torch.stack([own for _, own in objects], 1), strict=True):
        classifier = layer.get_submodule("class_head")
        assert isinstance(classifier, nn.Linear)
        # The mean of the old rows encodes objectness, and each row's offset from it encodes the class.
        mean_row, mean_query = classifier.weight[:old_count].mean(0), queries.mean(0)
        offset_norm = (classifier.weight[:old_count] - mean_row).norm(dim=1).mean()
        for label in set(labels.tolist()):
            class_mean = queries[np.flatnonzero(labels == label).tolist()].mean(0)
            offset = offset_norm * functional.normalize(class_mean - mean_query, dim=0)
            classifier.weight[label] = mean_row + offset
            classifier.bias[label] = classifier.bias[:old_count].mean() - offset @ mean_query
