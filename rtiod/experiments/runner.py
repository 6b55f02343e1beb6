"""`rtiod protocol`: reads the data, runs a trial for each recipe, and writes the results."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rtiod.data.dataset import Dataset
from rtiod.data.formats import read_labels
from rtiod.experiments.plot import plot_results
from rtiod.experiments.protocol import Protocol, Trial
from rtiod.experiments.recipes import JOINT
from rtiod.experiments.splits import order_classes, select_classes
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.progress import console

_TEST_FRACTION = 0.2


@dataclass(frozen=True)
class RecipeSummary:
    """A row of results.json."""

    recipe: str
    old: float
    new: float
    all: float
    gap: float  # to joint training
    forgetting: float | None  # AP that the old classes lost since the first phase
    instability: float | None
    gradient_ratio: float | None
    class_angle: float | None


def load_datasets(
    data: Path, test: Path | None, phases: str, shuffle: int | None, most_frequent: bool
) -> tuple[Dataset, Dataset]:
    """Return the training and test sets. Without `test`, the last fifth of the images is held out."""
    train = read_labels(data)
    train.require_objects()
    train = order_classes(train, phases, shuffle, most_frequent)
    if test:
        return train, select_classes(
            read_labels(test, split="val").reindex_after(train.classes), range(len(train.classes))
        )
    split = round(len(train.images) * (1 - _TEST_FRACTION))
    return replace(train, images=train.images[:split]), replace(train, images=train.images[split:])


def run_protocol(
    train: Dataset,
    test: Dataset,
    protocol: Protocol,
    recipes: Sequence[str],
    directory: Path,
    models_directory: Path | None,
) -> list[RecipeSummary]:
    """Run joint training and `recipes`, and write results.json and results.png to `directory`."""
    trials = {recipe: Trial(train, test, protocol, recipe, directory) for recipe in (JOINT, *recipes)}
    if directory.exists() and any(directory.iterdir()) and not (directory / "trials").is_dir():
        raise RtiodError(f"{directory} holds other files; give --out a new directory")
    (directory / "trials").mkdir(parents=True, exist_ok=True)
    results = []
    for recipe, trial in trials.items():
        console.print(f"Running {recipe}.")
        results.append(trial.run(models_directory))
    summaries = [
        RecipeSummary(
            result.recipe,
            result.old_ap,
            result.new_ap,
            result.all_ap,
            results[0].all_ap - result.all_ap,
            None if result.base_ap is None else result.base_ap - result.old_ap,
            result.instability,
            result.gradient_ratio,
            result.class_angle,
        )
        for result in results
    ]
    write_atomically(directory / "results.json", json.dumps(list(map(vars, summaries)), indent=1).encode())
    plot_results(results, directory / "results.png")
    return summaries
