"""Hier-DETR and FAS on COCO: prints a table, and writes results/incremental.json and a plot. It needs a GPU.

python benchmarks/incremental.py COCO_LABELS_NPZ TRAIN2017_DIRECTORY WORK_DIRECTORY [--steps 500] [--workers 10]

COCO_LABELS_NPZ has the arrays image_ids, image_indices, class_ids (0 to 79) and xyxy (fractions times 65,535). The
images are COCO train2017, stretched to a square. Training, validation and test images are disjoint subsets of it.
Repeat the command to resume.
"""

import argparse
import json
import math
import multiprocessing
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from statistics import fmean
from typing import NamedTuple

import cv2
import numpy as np
import torch

from rtiod.cli.tables import print_table
from rtiod.continual.methods import Hyperparameters
from rtiod.data.dataset import Dataset, LabelledImage
from rtiod.experiments.plot import plot_results
from rtiod.experiments.protocol import Protocol, Trial, TrialResult
from rtiod.experiments.recipes import MAIN_RECIPES
from rtiod.experiments.splits import parse_phase_sizes
from rtiod.training.loop import Budget
from rtiod_runtime.model_store.coco_classes import COCO_CLASSES
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.utils.images import read_image
from rtiod_runtime.utils.progress import console

RESULTS_PATH = Path(__file__).parent / "results" / "incremental.json"
SIDE, BATCH_SIZE, SEEDS = 160, 128, (0, 1, 2)
# An image is used only if all its objects are large enough for this input, as a fraction of the image's side.
MAX_OBJECT_COUNT, MIN_OBJECT_SIZE = 8, 0.08
# Training, validation and test images of each class, by the number of classes.
IMAGES_PER_CLASS = {20: (1000, 60, 150), 80: (300, 15, 40)}
VOC_CLASSES = (
    "airplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow",
    "dining table", "dog", "horse", "motorcycle", "person", "potted plant", "sheep", "couch", "train", "tv",
)  # fmt: skip
CLASS_NAMES = {20: VOC_CLASSES, 80: COCO_CLASSES}
# COCO lists its classes by supercategory. Each value is the index of a supercategory's first class.
SUPERCATEGORY_STARTS = {
    "person": 0, "vehicle": 1, "outdoor": 9, "animal": 14, "accessory": 24, "sports": 29,
    "kitchen": 39, "food": 46, "furniture": 56, "electronic": 62, "appliance": 68, "indoor": 73,
}  # fmt: skip
# The lengths of the first and of each later phase, in units of --steps. Joint training gets their sum.
PHASE_LENGTHS = {"10+10": (2, 1), "10+5+5": (2, 0.5), "15+5": (2.5, 0.5), "40+40": (2, 1), "70+10": (2.5, 0.5)}
ABLATIONS = ("fas-without-prior-queries", "fas-without-distillation", "fas-without-manifold")


@dataclass(frozen=True)
class TrialConfig:
    recipe: str
    hyperparameters: Hyperparameters = field(default_factory=Hyperparameters)
    phases: str = "10+10"
    seed: int = SEEDS[0]

    @property
    def name(self) -> str:
        defaults = asdict(Hyperparameters())
        changes = (f"{key}={value:g}" for key, value in asdict(self.hyperparameters).items() if value != defaults[key])
        return " ".join((self.recipe, *changes))


# Each search runs its candidates with the first seed. The one with the best validation AP gets the other seeds.
SEARCHES = {
    "fas": [TrialConfig("fas", Hyperparameters(distillation_weight=weight)) for weight in (5, 25)],
    "hier-detr": [TrialConfig("hier-detr", Hyperparameters(hierarchy_weight=weight)) for weight in (0.1, 0.005)],
    "best": [
        *map(TrialConfig, ("cl-detr+replay", "full")),
        TrialConfig("full", Hyperparameters(distillation_weight=5)),
        TrialConfig("full", Hyperparameters(learning_rate_factor=2)),
    ],
}


class Paths(NamedTuple):
    labels: Path
    images: Path
    work: Path


def select_datasets(paths: Paths, class_count: int) -> list[Dataset]:
    """Return class-balanced random subsets for training, validation and testing, without their pixels."""
    names = CLASS_NAMES[class_count]
    coco_indices = [COCO_CLASSES.index(name) for name in names]
    parents = np.searchsorted(list(SUPERCATEGORY_STARTS.values()), coco_indices, side="right") - 1
    classes = [
        ClassInfo(name=name, parents=(list(SUPERCATEGORY_STARTS)[parent],))
        for name, parent in zip(names, parents, strict=True)
    ]
    label_of_coco_index = np.full(len(COCO_CLASSES), -1)
    label_of_coco_index[coco_indices] = np.arange(class_count)

    arrays = dict(np.load(paths.labels))
    image_ids, labels = arrays["image_ids"], label_of_coco_index[arrays["class_ids"]]
    xyxy = arrays["xyxy"].astype(np.float32) * (SIDE / 65535)
    labels, xyxy, rows = (array[labels >= 0] for array in (labels, xyxy, arrays["image_indices"]))
    starts = np.searchsorted(rows, np.arange(len(image_ids) + 1))
    eligible = (np.diff(starts) <= MAX_OBJECT_COUNT) & (image_ids % 24 != 0)  # the general network validates on those
    eligible[rows[(xyxy[:, 2:] - xyxy[:, :2]).prod(1) < (MIN_OBJECT_SIZE * SIDE) ** 2]] = False

    def sample_subset(is_member: np.ndarray, images_per_class: int) -> Dataset:
        rng, available, images = np.random.default_rng(0), eligible & is_member, []
        for label in np.bincount(labels).argsort(kind="stable"):  # rare classes first
            candidates = np.unique(rows[labels == label])
            for row in rng.permutation(candidates[available[candidates]])[:images_per_class]:
                available[row], boxes = False, slice(starts[row], starts[row + 1])
                path, crowd = paths.images / f"{image_ids[row]:012d}.jpg", np.zeros(len(labels[boxes]), bool)
                images.append(LabelledImage(path, SIDE, SIDE, xyxy[boxes], labels[boxes], crowd))
        return Dataset(paths.labels, classes, [images[index] for index in rng.permutation(len(images))])

    is_validation, is_test = image_ids % 17 == 0, np.isin(image_ids % 17, (1, 2))
    memberships = (~is_validation & ~is_test, is_validation, is_test)
    return list(map(sample_subset, memberships, IMAGES_PER_CLASS[class_count]))


def cache_pixels(paths: Paths) -> None:
    """Decode and resize the images once, into files that all workers map."""
    paths.work.mkdir(parents=True, exist_ok=True)
    for class_count in IMAGES_PER_CLASS:
        if (path := paths.work / f"pixels{class_count}.npy").exists():
            continue
        files = [image.path for dataset in select_datasets(paths, class_count) for image in dataset.images]
        resize = partial(cv2.resize, dsize=(SIDE, SIDE), interpolation=cv2.INTER_AREA)
        with ThreadPoolExecutor(8) as executor:
            np.save(path, np.stack(list(executor.map(resize, executor.map(read_image, files)))))


@cache
def load_datasets(paths: Paths, class_count: int) -> list[Dataset]:
    pixels = iter(np.asarray(np.load(paths.work / f"pixels{class_count}.npy", mmap_mode="c")))
    return [
        replace(dataset, images=[replace(image, pixels=next(pixels)) for image in dataset.images])
        for dataset in select_datasets(paths, class_count)
    ]


def configure_worker() -> None:
    console.quiet = True
    cv2.setNumThreads(0)
    torch.set_num_threads(1)


def run_trial(paths: Paths, steps: int, config: TrialConfig) -> TrialResult:
    budgets = (Budget(math.inf, round(length * steps)) for length in (*PHASE_LENGTHS[config.phases], 3))
    protocol = Protocol(
        config.phases,
        "tiny",
        *budgets,
        config.seed,
        (SIDE, SIDE),
        BATCH_SIZE,
        flip=True,
        compile=torch.cuda.is_available(),
    )
    protocol = replace(protocol, hyperparameters=config.hyperparameters)
    train, validation, test = load_datasets(paths, sum(parse_phase_sizes(config.phases)))
    result = Trial(train, test, protocol, config.recipe, paths.work, validation).run()
    torch.cuda.empty_cache()
    return replace(result, recipe=config.name)


def run_experiment(executor: Executor, run: Callable[[TrialConfig], TrialResult]) -> Iterator[TrialResult]:
    """Submit the trials in the order of their importance, and yield their results."""
    futures: dict[TrialConfig, Future[TrialResult]] = {}

    def submit(configs: Sequence[TrialConfig], seeds: Sequence[int], protocols: Sequence[str]) -> None:
        for phases in protocols:
            for config in (replace(config, phases=phases, seed=seed) for config in configs for seed in seeds):
                futures[config] = futures.get(config) or executor.submit(run, config)

    main_protocol = TrialConfig.phases
    main_configs = list(map(TrialConfig, MAIN_RECIPES))
    submit(main_configs, SEEDS, [main_protocol])
    submit([config for candidates in SEARCHES.values() for config in candidates], SEEDS[:1], [main_protocol])
    submit(list(map(TrialConfig, ABLATIONS)), SEEDS, [main_protocol])
    winners = {
        name: max(candidates, key=lambda config: futures[config].result().validation_ap or 0)
        for name, candidates in SEARCHES.items()
    }
    submit(list(winners.values()), SEEDS, [main_protocol])
    submit([*main_configs, winners["best"]], SEEDS[:1], list(PHASE_LENGTHS))
    return (future.result() for future in futures.values())


def report_results(results: Sequence[TrialResult]) -> None:
    RESULTS_PATH.parent.mkdir(exist_ok=True)
    RESULTS_PATH.write_text(json.dumps(list(map(asdict, results)), indent=1) + "\n")
    plot_results(results, RESULTS_PATH.with_suffix(".png"))
    groups = defaultdict(list)
    for result in results:
        groups[result.protocol, result.recipe].append((result.old_ap, result.new_ap, result.all_ap))
    rows = [
        (*key, len(aps), *map(fmean, zip(*aps, strict=True)), float(np.ptp(aps, axis=0)[2]))
        for key, aps in groups.items()
    ]
    print_table(("Protocol", "Recipe", "Seeds", "Old AP", "New AP", "All AP", "Range over seeds"), rows)


def create_parser(description: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    for name in Paths._fields:
        parser.add_argument(name, type=Path)
    return parser


def main() -> None:
    parser = create_parser(__doc__)
    parser.add_argument("--steps", type=int, default=500, help="of the second phase of 10+10")
    parser.add_argument("--workers", type=int, default=10, help="processes that share the GPU")
    arguments = parser.parse_args()
    paths = Paths(arguments.labels, arguments.images, arguments.work)
    cache_pixels(paths)
    with ProcessPoolExecutor(arguments.workers, multiprocessing.get_context("spawn"), configure_worker) as executor:
        report_results(list(run_experiment(executor, partial(run_trial, paths, arguments.steps))))


if __name__ == "__main__":
    main()
