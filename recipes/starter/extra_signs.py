"""Model-labelled boxes that a data set lacks, in CSV files with the columns frame, x1, y1, x2, y2 and label.

A label is a catalogue meaning, `sign` (any other sign), `unsure`, or empty for a hard negative.

extra_signs.csv has the signs of GTSDB's training frames that lie outside its 43 classes. As background, they would
teach the proposer that only rendered signs are signs. Its boxes are an early proposer's.
"""

import csv
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from rtiod.data.dataset import LabelledImage
from rtiod_runtime.model_store.embeddings import BACKGROUND
from rtiod_runtime.utils.files import write_atomically

GTSDB_EXTRA_SIGNS = Path(__file__).with_suffix(".csv")
_COLUMNS = ("frame", "x1", "y1", "x2", "y2", "label")
SIGN, UNSURE = "sign", "unsure"
BoxRow = tuple[LabelledImage, np.ndarray, str]  # an image, an xyxy box and a label


class ExtraSigns(NamedTuple):
    images: list[LabelledImage]  # with the extra signs as boxes, and the unsure ones as crowd regions
    by_meaning: dict[str, list[tuple[LabelledImage, int]]]
    hard_negatives: list[tuple[LabelledImage, np.ndarray]]


def write_extra_signs(csv_path: Path, rows: Iterable[BoxRow]) -> None:
    writer = csv.writer(text := io.StringIO())
    writer.writerow(_COLUMNS)
    writer.writerows((image.path.name, *(f"{value:.1f}" for value in box), label) for image, box, label in rows)
    write_atomically(csv_path, text.getvalue().encode())


def add_extra_signs(images: Sequence[LabelledImage], csv_path: Path) -> ExtraSigns:
    """Add the boxes of `csv_path` to `images`, matched by file name."""
    rows_by_frame = defaultdict(list)
    with csv_path.open(newline="") as file:
        for row in csv.DictReader(file):
            rows_by_frame[row["frame"]].append(row)
    extra = ExtraSigns([], {}, [])
    for image in images:
        rows = rows_by_frame[image.path.name]
        xyxy = np.array([[row[key] for key in _COLUMNS[1:5]] for row in rows], np.float32).reshape(-1, 4)
        labels = np.array([row["label"] for row in rows], str)
        is_sign = labels != BACKGROUND
        labelled = image.with_boxes(xyxy[is_sign], np.zeros(is_sign.sum(), int), labels[is_sign] == UNSURE)
        extra.images.append(labelled)
        extra.hard_negatives.extend((labelled, box) for box in xyxy[~is_sign])
        for index, label in enumerate(labels[is_sign].tolist(), len(image.xyxy)):
            if label not in (SIGN, UNSURE):
                extra.by_meaning.setdefault(label, []).append((labelled, index))
    return extra
