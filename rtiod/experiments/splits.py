"""The split of a data set into phases. As in CL-DETR, phases have disjoint images and label only their own classes."""

import re
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from rtiod.data.dataset import Dataset, LabelledImage
from rtiod_runtime.errors import RtiodError


def parse_phase_sizes(phases: str) -> list[int]:
    """Return the class count of each phase of, for example, "70+10" or "40+10x4"."""
    if not re.fullmatch(r"[1-9]\d*(\+[1-9]\d*([x×][1-9]\d{0,2})?)+", phases):
        raise RtiodError(f"--phases {phases} is not a split; write it as 70+10 or 40+10x4")
    return [int(size) for size, times in re.findall(r"(\d+)(?:[x×](\d+))?", phases) for _ in range(int(times or 1))]


def order_classes(dataset: Dataset, phases: str, shuffle: int | None, most_frequent: bool) -> Dataset:
    """Renumber the classes in the order in which they are learned: the file's, or shuffled with the seed `shuffle`."""
    count, order = sum(parse_phase_sizes(phases)), np.arange(len(dataset.classes))
    if most_frequent:
        order = np.argsort(-np.array(dataset.count_boxes()), kind="stable")[:count]
    if len(order) != count:
        remedy = "correct it, or give --most-frequent" if count < len(order) else "correct it"
        raise RtiodError(f"--phases {phases} adds up to {count} classes, but the data has {len(order)}; {remedy}")
    return select_classes(
        dataset, (order if shuffle is None else np.random.default_rng(shuffle).permutation(order)).tolist()
    )


def select_classes(dataset: Dataset, labels: Sequence[int]) -> Dataset:
    """Keep only the classes `labels`, renumbered in that order."""
    indices = np.full(len(dataset.classes), -1)
    indices[list(labels)] = np.arange(len(labels))
    images = [
        replace(image, labels=indices[image.labels]).select_boxes(indices[image.labels] >= 0)
        for image in dataset.images
    ]
    return replace(dataset, classes=[dataset.classes[label] for label in labels], images=images)


def split_images(images: Sequence[LabelledImage], sizes: Sequence[int]) -> list[list[LabelledImage]]:
    """Give each image to one of the phases whose classes it shows, with the labels of that phase only.

    A phase takes a contested image with a probability equal to its fraction of the remaining classes. So protocols
    with the same first phase have the same first images.
    """
    ends = np.cumsum(sizes)
    draws = np.random.default_rng(0).random((len(sizes), len(images)))
    phases: list[list[LabelledImage]] = [[] for _ in sizes]
    for index, image in enumerate(images):
        box_phases = np.searchsorted(ends, image.labels, side="right")
        candidates = sorted(set(box_phases[~image.crowd].tolist()))
        for phase in candidates:
            if phase == candidates[-1] or draws[phase, index] < sizes[phase] / sum(sizes[phase:]):
                phases[phase].append(image.select_boxes(box_phases == phase))
                break
    return phases
