"""Measures the general network's classes as served. Teaching goes through the command line, with its defaults.

python benchmarks/objects.py DATA_DIRECTORY CASE... [--coco DIR] [--chess DIR] [--test-images N] [--figure FILE]

`frame` keeps its model with 20 taught classes in --keep-model, for benchmarks/speed.py.
"""

import argparse
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory

import numpy as np

from comparison import print_comparison
from rtiod.continual.objects.encoder import ObjectEncoder
from rtiod.data.coco_writer import write_coco
from rtiod.data.dataset import Dataset, sample_evenly
from rtiod.data.formats import read_labels
from rtiod_calib.evaluation import evaluate
from rtiod_runtime.acceptance.commit import commit_update
from rtiod_runtime.acceptance.state import ModelState
from rtiod_runtime.inference.detector import VersionDetector
from rtiod_runtime.model_store.coco_classes import COCO_CLASSES
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.manifest import ClassInfo, Provenance
from rtiod_runtime.sources.files import sample_frames
from rtiod_runtime.utils.images import resize_image, write_image
from timing import time_command

ROAD_USERS = ("person", "bicycle", "car", "motorcycle", "bus", "truck")
HIGHWAY = "video/highway.mp4"  # it shows no cone, chess piece, traffic light or crosswalk sign
# The set, the number of training images (None for all), and the number of draws. `-full` selects that mode.
TEACHING_CASES = {
    "one-cone": ("cones", 1, 5),
    "ten-cones": ("cones", 10, 1),
    "cones": ("cones", None, 1),
    "cones-full": ("cones", None, 1),
    "roadsigns": ("roadsigns", None, 1),
    "chess": ("chess", 10, 1),
}


def open_detector(model: Path, class_names: list[str]) -> VersionDetector:
    return VersionDetector(model, select_class=class_names.__contains__)


def read_test_set(arguments: argparse.Namespace, path: Path, image_directory: Path | None = None) -> Dataset:
    dataset = read_labels(path, image_directory)
    return replace(dataset, images=sample_evenly(dataset.images, arguments.test_images))


def measure_catalogue(arguments: argparse.Namespace, case: str, model: Path) -> None:
    """Score COCO's classes without any example."""
    if case == "coco":
        dataset = read_test_set(arguments, arguments.data / "coco/val.json", arguments.coco)
    else:
        dataset = read_test_set(arguments, arguments.data / "objects/vehicles/test.json")
    names = [info.name.replace("motorbike", "motorcycle") for info in dataset.classes]
    dataset = replace(dataset, classes=[ClassInfo(name=name) for name in names])
    time_command("classes", "add", *(name for name in names if name in COCO_CLASSES), "--model", model)
    result = evaluate(detector := open_detector(model, names), dataset)
    print(f"{case}: {result.ap:.1f} AP, {result.ap50:.1f} AP50 on {result.images} images", flush=True)
    if arguments.figure:
        images = [image.read() for image in sample_evenly(dataset.images, 8)]
        cells = [resize_image(detector(image).draw(image), 320, 320) for image in images]
        write_image(arguments.figure, np.vstack((np.hstack(cells[:4]), np.hstack(cells[4:]))))


def measure_teaching(arguments: argparse.Namespace, case: str, directory: Path) -> None:
    """Teach and score each draw. For the last one, also count false alarms and merge its pack into a new model."""
    set_name, image_count, draw_count = TEACHING_CASES[case]
    train_path, test_path = {
        "cones": (arguments.data / "objects/cones" / name for name in ("train.json", "test.json")),
        "roadsigns": (arguments.data / "roadsigns" / name for name in ("signs.json", "test.json")),
        "chess": (arguments.chess / name / "_annotations.coco.json" for name in ("train", "valid")),
    }[set_name]
    train, test, ap50_values = read_labels(train_path), read_test_set(arguments, test_path), []
    names, labelled = [info.name for info in train.classes], [image for image in train.images if len(image.labels)]
    mode = "full" if case.endswith("-full") else "instant"
    for seed in range(draw_count):
        model, labels_path = (
            directory / f"draw-{seed}",
            directory / f"labels-{seed}.json" if image_count else train_path,
        )
        if image_count:
            indices = np.random.default_rng(seed).permutation(len(labelled))[:image_count]
            write_coco(labels_path, train.classes, [labelled[index] for index in indices])
        shutil.copytree(arguments.starter, model)
        run = time_command("learn", "--model", model, "--new-classes", labels_path, "--mode", mode)
        ap50_values.append(evaluate(detector := open_detector(model, names), test).ap50)
        print(f"{case}, draw {seed}: {ap50_values[-1]:.1f} AP50; {run}", flush=True)
    frames = sample_frames(arguments.data / HIGHWAY, arguments.test_images)
    alarm_count = sum(len(detector(frame)) for frame in frames)
    pack_path, other_model = directory / "classes.rtiod", directory / "other"
    time_command("pack", "--model", model, "--out", pack_path)
    shutil.copytree(arguments.starter, other_model)
    time_command("merge", pack_path, "--model", other_model)
    pixels = labelled[0].read()
    scores = [each.detect_candidates(pixels).scores for each in (detector, open_detector(other_model, names))]
    print(
        f"{case}: mean {fmean(ap50_values):.1f} AP50; {alarm_count} false alarms in {len(frames)} highway frames; "
        f"pack of {pack_path.stat().st_size / 1000:.0f} kB, equal scores: {np.array_equal(*scores)}",
        flush=True,
    )


def measure_frame(arguments: argparse.Namespace, model: Path) -> None:
    """Time a frame as classes are added. The taught classes are copies of one, so their candidates add up."""
    detectors = {"signs": VersionDetector(model)}
    time_command("classes", "add", *ROAD_USERS, "--model", model)
    baseline = {"signs and road users": VersionDetector(model)}
    images = [image for image in read_labels(arguments.data / "objects/cones/train.json").images if len(image.labels)]
    (payload,) = ObjectEncoder(detectors["signs"].backend_config).extract_payloads(images[:10], {0}).values()
    directory = ModelDirectory.open(model)
    with directory.lock_for_writing():
        parent = ModelState.load(directory)
        for count in (100, 20):
            classes = [*parent.classes, *(ClassInfo(name=f"object {index}") for index in range(count))]
            payloads = dict.fromkeys(range(len(parent.classes), len(classes)), payload)
            state = parent.with_log(parent.log.record_update(classes, None, payloads, "benchmark"))
            provenance = Provenance(action="learn", source="benchmark")
            commit_update(directory, state, None, provenance)
            detectors[f"signs, road users and {count} taught classes"] = VersionDetector(model)
    print_comparison(detectors, baseline, sample_frames(arguments.data / HIGHWAY, 10), 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("cases", nargs="+", choices=("coco", "vehicles", *TEACHING_CASES, "frame"))
    parser.add_argument("--coco", type=Path, help="the directory to which the paths in coco/val.json are relative")
    parser.add_argument("--chess", type=Path, default=Path("chess"), help="the directory with train/ and valid/")
    parser.add_argument("--test-images", type=int, default=10_000, help="score at most this many images of a set")
    parser.add_argument("--figure", type=Path, help="draw results of the case `coco` or `vehicles` to this file")
    parser.add_argument("--keep-model", type=Path, help="a new directory for the model of the case `frame`")
    arguments = parser.parse_args()
    with TemporaryDirectory() as scratch:
        time_command("init", "--model", starter := Path(scratch, "starter"))
        arguments.starter = starter
        VersionDetector(starter)  # exports once, which is not part of teaching
        for case in arguments.cases:
            (directory := Path(scratch, case)).mkdir()
            if case in TEACHING_CASES:
                measure_teaching(arguments, case, directory)
                continue
            model = arguments.keep_model if case == "frame" and arguments.keep_model else directory / "model"
            shutil.copytree(arguments.starter, model)
            if case == "frame":
                measure_frame(arguments, model)
            else:
                measure_catalogue(arguments, case, model)


if __name__ == "__main__":
    main()
