"""A bar chart of trial results."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from rtiod.experiments.protocol import TrialResult


def plot_results(results: Iterable[TrialResult], path: Path) -> None:
    """Plot the mean old, new and all-class AP of each protocol and recipe. Error bars span the seeds."""
    groups = defaultdict(list)
    for result in results:
        groups[f"{result.protocol} {result.recipe}"].append((result.old_ap, result.new_ap, result.all_ap))
    means, lows, highs = (np.array([reduce(aps, 0) for aps in groups.values()]) for reduce in (np.mean, np.min, np.max))
    figure = Figure(figsize=(8, 1.2 + 0.55 * len(groups)), layout="constrained")
    axes, rows = figure.subplots(), np.arange(len(groups))
    for column, name in enumerate(("old", "new", "all")):
        errors = np.abs(np.stack((lows, highs)) - means)[..., column]
        bars = axes.barh(rows + 0.27 * (column - 1), means[:, column], 0.25, xerr=errors, label=f"{name} classes")
        axes.bar_label(bars, fmt="%.1f", fontsize=8, padding=2)
    axes.set_yticks(rows, list(groups))
    axes.invert_yaxis()
    axes.set_xlabel("AP after the last phase")
    figure.legend(loc="outside lower center", ncols=3)
    figure.savefig(path, dpi=100)
