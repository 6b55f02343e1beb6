"""Teaches and scores through the command line, with wall time and peak memory.

python benchmarks/learning.py DATA_DIRECTORY WORK_DIRECTORY CASE... [--seeds 3] [--base-minutes 5] [--starter DIRECTORY]

Base models that are already in WORK_DIRECTORY are reused, so cases can share them.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from statistics import fmean, median

import cv2
import numpy as np

from rtiod import Detector
from rtiod.data.coco_writer import convert_to_coco, write_coco
from rtiod.data.dataset import Dataset, LabelledImage, group_objects_by_class
from rtiod.data.formats import read_labels
from rtiod_calib.evaluation import detect_all, evaluate_detections
from rtiod_runtime.acceptance.matching import UNMATCHED, match_boxes
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.sources.files import sample_frames
from timing import RTIOD, Run, time_command

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from support import start_serve, wait_until

# The base, the files to learn, and the options of `learn`.
GTSDB_CASES = {
    "joint": ("joint27", (), ()),
    "quick": ("base21", ("new6",), ()),
    "branch": ("base21", ("new6",), ("--mode", "branch")),
    "beside-serve": ("base21", ("new6",), ()),
    "no-replay": ("base21", ("new6",), ()),
    "full": ("base21", ("new6",), ("--mode", "full", "--minutes", "3")),
    "steps": ("base15", ("step1", "step2", "step3", "step4"), ()),
}
STARTER_CASES = ("five", "own-names", "drawings", "many", "correction", "wrong-label", "fifty", "pack", "live")


@dataclass
class BenchmarkContext:
    data: Path
    work: Path
    base: Path
    seed: int = 0

    def copy_base(self, name: str, ignore: str = "") -> Path:
        shutil.rmtree(model := self.work / f"{name}-{self.seed}", ignore_errors=True)
        return shutil.copytree(self.base, model, ignore=shutil.ignore_patterns(ignore))

    def learn(self, model: Path, labels: Path, *options: object) -> Run:
        with (self.work / "learn.log").open("a") as log:
            return time_command(
                "learn", "--new-classes", labels, "--model", model, "--seed", self.seed, *options, output=log.fileno()
            )

    def write_labels(self, name: str, dataset: Dataset) -> Path:
        document = convert_to_coco(dataset.classes, dataset.images, (str(image.path) for image in dataset.images))
        (path := self.work / f"{name}.json").write_text(json.dumps(document))
        return path

    def describe_highway(self, model: Path) -> str:
        """Describe the detections of taught classes, and the frame time against the base's, interleaved."""
        detectors, frames = (Detector(self.base), Detector(model)), sample_frames(self.data / "video/highway.mp4", 999)
        seconds, alarms = ([], []), Counter()
        for frame in frames:
            for detector, times in zip(detectors, seconds, strict=True):
                started, detections = time.perf_counter(), detector(frame)
                times.append(time.perf_counter() - started)
            alarms.update(name for name in detections.names if name not in detectors[0].classes)
        return (
            f"{alarms.total()} highway alarms {dict(alarms)}, frame time {median(seconds[1]) / median(seconds[0]):.2f}×"
        )


@cache  # the base is scored once, and every other directory has a name of its own
def score_test27(data: Path, model: Path) -> dict[str, float]:
    """Return the AP of the classes that the model knows."""
    dataset, detector = read_labels(data / "gtsdb/test27.json"), Detector(model)
    per_class = evaluate_detections(dataset, detect_all(detector, dataset)).per_class
    return {name: each.ap for name, each in per_class.items() if name in detector.classes}


def describe_accuracy(model: Path, test: Dataset) -> str:
    detector = Detector(model)
    if not {info.name for info in test.classes} & set(detector.classes):
        return "rejected"
    candidates, correct_count, false_count = detect_all(detector, test), 0, 0
    indexed = test.reindex_after(detector.version.manifest.classes)
    labels = list(group_objects_by_class(indexed.images))
    for image, detections in zip(indexed.images, map(detector.apply_thresholds, candidates), strict=True):
        matches = match_boxes(image, detections[np.isin(detections.class_ids, labels)])
        correct_count, false_count = correct_count + (matches >= 0).sum(), false_count + (matches == UNMATCHED).sum()
    precision, recall = correct_count / max(1, correct_count + false_count), correct_count / sum(test.count_boxes())
    return f"{evaluate_detections(test, candidates).ap50:.1f} AP50, precision {precision:.1%}, recall {recall:.1%}"


def rename_classes(dataset: Dataset) -> Dataset:
    """Return `dataset` with class names that the catalogue lacks."""
    return replace(dataset, classes=[ClassInfo(name=f"my {info.name.partition('--')[2]}") for info in dataset.classes])


def run_starter_case(context: BenchmarkContext, case: str) -> str:
    data, model, rng = context.data, context.copy_base(case), np.random.default_rng(context.seed)
    five, test = data / "abroad/five.json", read_labels(data / "abroad/test.json")
    if case == "five":
        run = context.learn(model, five)
    elif case == "own-names":
        run, test = (
            context.learn(model, context.write_labels(case, rename_classes(read_labels(five)))),
            rename_classes(test),
        )
    elif case == "drawings":
        shutil.rmtree(directory := context.work / "drawings", ignore_errors=True)
        directory.mkdir()
        for info in test.classes:
            shutil.copy(rng.choice(sorted((data / "sign-catalogue").rglob(f"{info.name}--*.png"))), directory)
        run = context.learn(model, directory)
    elif case == "many":  # no set at hand has 400 photos of five signs, so five known ones are removed first
        gtsdb = read_labels(data / "gtsdb/train43.json")
        largest = np.argsort(gtsdb.count_boxes())[-5:]
        subprocess.run(
            [*RTIOD, "classes", "remove", *(gtsdb.classes[n].name for n in largest), "--model", model], check=True
        )
        images = [image.select_boxes(np.isin(image.labels, largest)) for image in gtsdb.images]
        images = sorted(images, key=lambda image: not len(image.labels))[:400]
        run = context.learn(model, context.write_labels(case, replace(gtsdb, images=images)))
        test = None
    elif case == "correction":  # one 60, dark and blurred, so that it is unlike those that the starter has seen
        gtsdb = read_labels(data / "gtsdb/train43.json")
        members = group_objects_by_class(gtsdb.images)[[info.name for info in gtsdb.classes].index("speed limit 60")]
        image, box = members[rng.integers(len(members))]
        dark = LabelledImage.from_array(cv2.GaussianBlur(image.read() // 4, (0, 0), 1.5), image.xyxy[box], [0])
        write_coco(labels := context.work / "sixty.json", [ClassInfo(name="speed limit 60")], [dark])
        run, test = context.learn(model, labels), None
    elif case == "wrong-label":
        known = read_labels(data / "abroad/known.json")
        label = [info.name for info in known.classes].index("stop")
        stops = [image.select_boxes(image.labels == label) for image in known.images if label in image.labels]
        mislabelled = replace(stops[rng.integers(len(stops))].select_boxes(slice(1)), labels=np.zeros(1, int))
        run = context.learn(
            model, context.write_labels(case, Dataset(five, [ClassInfo(name="give way")], [mislabelled]))
        )
        test = replace(known, images=stops)
    elif case == "fifty":
        dataset = read_labels(five)
        parts = np.array_split(rng.permutation(len(dataset.images)), 50)
        files = (
            context.write_labels(case, replace(dataset, images=[dataset.images[n] for n in part])) for part in parts
        )
        runs = [context.learn(model, file) for file in files]
        run = f"{sum(not each.status for each in runs)} of 50 accepted, the last in {runs[-1]}"
    elif case == "pack":
        context.learn(model, five)
        time_command("pack", "--model", model, "--out", pack := context.work / "five.rtiod")
        model = context.copy_base("merged")
        run = f"{pack.stat().st_size / 1e6:.2f} MB, merged in {time_command('merge', pack, '--model', model)}"
    else:
        return run_live_case(context, model, five)
    loss = fmean(score_test27(context.data, context.base).values()) - fmean(score_test27(context.data, model).values())
    accuracy = describe_accuracy(model, test) if test else ""
    return f"{run}; {accuracy}; test27 loses {loss:.2f} AP; {context.describe_highway(model)}"


def run_live_case(context: BenchmarkContext, model: Path, labels: Path) -> str:
    with start_serve(
        context.work, context.data / "video/highway.mp4", "--loop", "--realtime", "--model", model
    ) as stream:
        wait_until(lambda: len(stream.read_records()) > 50)
        first, started = len(stream.read_records()), time.monotonic()
        run = context.learn(model, labels)
        wait_until(lambda: stream.read_records()[-1]["model_version"] == 2)
        seconds, numbers = time.monotonic() - started, [line["frame"] for line in stream.read_records()[first:]]
    return f"{run}; served after {seconds:.1f} s, at {len(numbers) / seconds:.1f} frames a second of 25"


def run_gtsdb_case(context: BenchmarkContext, case: str) -> str:
    _, files, options = GTSDB_CASES[case]
    before, model = (
        score_test27(context.data, context.base),
        context.copy_base(case, "replay*" if case == "no-replay" else ""),
    )
    stream = (context.data / "video/highway.mp4", "--loop", "--realtime", "--model", model)
    with start_serve(context.work, *stream) if case == "beside-serve" else nullcontext():
        runs = [str(context.learn(model, context.data / f"gtsdb/{file}.json", *options)) for file in files]
    after = score_test27(context.data, model)
    new = [value for name, value in after.items() if name not in before] or [0]
    old = f"old {fmean(before.values()):.1f} to {fmean(after[name] for name in before):.1f}"
    return f"{runs}; {old}, new {fmean(new):.1f}, all {fmean(after.values()):.1f} AP"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("cases", nargs="+", choices=[*STARTER_CASES, *GTSDB_CASES])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--base-minutes", default="5")
    parser.add_argument("--starter", type=Path, help="a model directory to use instead of the starter")
    arguments = parser.parse_args()
    data, work = arguments.data.resolve(), arguments.work
    work.mkdir(parents=True, exist_ok=True)
    for case in arguments.cases:
        name = GTSDB_CASES[case][0] if case in GTSDB_CASES else "starter"
        base = arguments.starter if name == "starter" and arguments.starter else work / name
        if not (base / "current").exists():
            training = ("train", "--data", data / f"gtsdb/{name}.json", "--minutes", arguments.base_minutes)
            print(f"{name}: {time_command(*(('init',) if name == 'starter' else training), '--model', base)}")
        Detector(base)  # the base's export is no part of an update
        for seed in range(arguments.seeds):
            run_case = run_gtsdb_case if case in GTSDB_CASES else run_starter_case
            print(f"{case}, seed {seed}: {run_case(BenchmarkContext(data, work, base, seed), case)}", flush=True)


if __name__ == "__main__":
    main()
