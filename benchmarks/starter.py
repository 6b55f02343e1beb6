"""A starter's accuracy on German and Russian signs, as served.

python benchmarks/starter.py DATA WORK [--model DIR]

WORK gets a contact sheet of every detection in the highway video with the whole catalogue added.
"""

import argparse
import shutil
from collections import Counter
from pathlib import Path

from rtiod import Detector
from rtiod.continual.class_edits import add_classes
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod.data.formats import read_labels
from rtiod.data.inspection import render_contact_sheet
from rtiod.versioning.init import init
from rtiod_calib.evaluation import evaluate
from rtiod_runtime.inference.detections import compute_pairwise_iou
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.sources.files import sample_frames
from rtiod_runtime.utils.images import write_image


def count_named_objects(detector: Detector, dataset: Dataset) -> str:
    """Describe how many of the dataset's objects get any class at the default threshold."""
    names: Counter[str] = Counter()
    for image in dataset.images:
        detections = detector(image.read())
        for covering in compute_pairwise_iou(image.xyxy, detections.xyxy) >= 0.5:
            names.update(list(detections[covering].names)[:1])
    return f"{names.total()} of {sum(dataset.count_boxes())}: {dict(names)}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--model", type=Path, help="instead of the packaged starter")
    arguments = parser.parse_args()
    data, model = arguments.data, arguments.work / "model"
    shutil.copytree(arguments.model, model) if arguments.model else init(model, "starter")

    abroad = read_labels(data / "abroad/test.json")
    print(f"gtsdb/test27: {evaluate(Detector(model), read_labels(data / 'gtsdb/test27.json')).ap:.1f} AP")
    print(f"abroad/known: {evaluate(Detector(model), read_labels(data / 'abroad/known.json')).ap50:.1f} AP50")
    print(f"abroad/test, not added, given a name: {count_named_objects(Detector(model), abroad)}")
    add_classes(ModelDirectory(model), [info.name for info in abroad.classes])
    added = evaluate(Detector(model), abroad)
    weak = {name: round(float(each.ap50)) for name, each in added.per_class.items() if each.ap50 < 90}
    print(f"abroad/test, added: {added.ap50:.1f} AP50; under 90: {weak}")

    add_classes(ModelDirectory(model), ["*"])
    detector, frames = Detector(model), sample_frames(data / "video/highway.mp4", 1000)
    pairs = zip(frames, map(detector, frames), strict=True)
    images = [LabelledImage.from_array(frame, detections.xyxy, detections.class_ids) for frame, detections in pairs]
    print(f"highway, all added: {sum(len(image.labels) for image in images)} detections in {len(frames)} frames")
    manifest = detector.version.manifest
    contact_sheet = render_contact_sheet(Dataset(Path(), manifest.classes, images), manifest.preprocessing)
    write_image(arguments.work / "highway.jpg", contact_sheet)


if __name__ == "__main__":
    main()
