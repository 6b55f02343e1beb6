"""Plots latency by stage and, where it was measured, accuracy against latency."""

import io
from collections.abc import Mapping
from itertools import cycle
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from rtiod_calib.stage_timing import STAGES, Latency
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.output_paths import FileKind

# Matplotlib names itself at the start of a PNG or an SVG, which distinguishes a plot from a photo.
_PDF_HEADER = b"%PDF-1.4\n%\xac\xdc \xab\xba"
PLOT = FileKind("a plot", (".png", ".svg", ".pdf"), lambda head: b"Matplotlib" in head or head.startswith(_PDF_HEADER))


def plot_latency(
    latencies: Mapping[str, Latency], ap: Mapping[str, float], target_fps: float | None, path: Path
) -> None:
    figure = Figure(figsize=(12 if ap else 7.5, max(3.6, 1.6 + 0.45 * len(latencies))), layout="constrained")
    stage_axes = figure.add_subplot(1, 2 if ap else 1, 1)
    names, left = list(latencies), np.zeros(len(latencies))
    for stage in STAGES:
        medians = [each.stages[stage].p50 for each in latencies.values()]
        stage_axes.barh(names, medians, 0.6, left=left, label=stage)
        left += medians
    stage_axes.scatter(
        [each.frame.p99 for each in latencies.values()], names, 120, "black", marker="|", label="frame, p99"
    )
    stage_axes.invert_yaxis()
    stage_axes.set_xlabel("median milliseconds")
    figure.legend(loc="outside lower center", ncols=6)
    if ap:
        accuracy_axes = figure.add_subplot(1, 2, 2)
        for (name, each), marker in zip(latencies.items(), cycle("os^")):
            accuracy_axes.scatter(each.frame.p95, ap[name], marker=marker, label=name)
        accuracy_axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), fontsize=8)
        if target_fps:
            accuracy_axes.axvline(1000 / target_fps, color="grey", linestyle="--")
        accuracy_axes.margins(0.25)
        accuracy_axes.set(xlabel="milliseconds per frame, p95", ylabel="AP", xlim=(0, None))
    figure.savefig(buffer := io.BytesIO(), format=path.suffix[1:].lower(), dpi=100)
    path.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(path, buffer.getvalue())
