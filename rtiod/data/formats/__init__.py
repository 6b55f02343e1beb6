"""Reads labels of any format into a Dataset. docs/labels.md lists the formats.

`discovery` detects the format, its reader parses the files into `records.Labels`, `pairing` finds each image, and
`validation` checks the boxes and builds the Dataset. A new format needs a reader, an entry in the tables below and a
rule in `discovery.detect_format`. Nothing here imports torch.
"""

from pathlib import Path

from rtiod.data.dataset import Dataset
from rtiod.data.formats.coco import read_coco
from rtiod.data.formats.context import ReadContext, Split
from rtiod.data.formats.cvat import read_cvat
from rtiod.data.formats.discovery import LabelSet, discover_labels
from rtiod.data.formats.label_studio import read_label_studio
from rtiod.data.formats.labelme import read_labelme
from rtiod.data.formats.mtsd import read_mtsd
from rtiod.data.formats.pairing import pair_with_images
from rtiod.data.formats.results import read_results
from rtiod.data.formats.short import read_short
from rtiod.data.formats.single_object import read_single_object_images
from rtiod.data.formats.validation import build_dataset
from rtiod.data.formats.voc import read_voc
from rtiod.data.formats.yolo import read_yolo
from rtiod_runtime.errors import RtiodError, escape_unprintable
from rtiod_runtime.utils.progress import console

_SET_READERS = {
    "coco": read_coco,
    "cvat": read_cvat,
    "label_studio": read_label_studio,
    "results": read_results,
    "short": read_short,
    "yolo": read_yolo,
}
_PER_IMAGE_READERS = {"labelme": read_labelme, "mtsd": read_mtsd, "voc": read_voc}


def read_labels(path: Path, images: Path | None = None, split: Split = "train", quiet: bool = False) -> Dataset:
    """Read a label file or directory, or else single-object images. Skipped items are printed unless `quiet`.

    images: the image directory, if not the format's default.
    split: the split to read, if the dataset has several.
    """
    context = ReadContext(split, images)
    label_set = discover_labels(path, context)
    dataset = _read_label_set(path, label_set, context) if label_set else read_single_object_images(path, context)
    for note in () if quiet else dict.fromkeys(context.notes):
        console.print(escape_unprintable(note))
    return dataset


def read_stored_labels(path: Path) -> Dataset:
    """Read COCO labels from a model directory. It is untrusted, so images outside `path.parent` are rejected."""
    dataset = _read_label_set(path, LabelSet("coco", path), ReadContext(image_directory=path.parent, is_stored=True))
    root = path.parent.resolve()
    if outside := [image.path for image in dataset.images if not image.path.resolve().is_relative_to(root)]:
        raise RtiodError(f"{path} leads outside its directory, to {outside[0]}; restore it from a copy, or delete it")
    return dataset


def _read_label_set(path: Path, label_set: LabelSet, context: ReadContext) -> Dataset:
    if label_set.format in _PER_IMAGE_READERS:
        labels = _PER_IMAGE_READERS[label_set.format](label_set.path, label_set.files, context)
    else:
        labels = _SET_READERS[label_set.format](label_set.path, context)
    return build_dataset(path, labels, pair_with_images(labels, context), context)
