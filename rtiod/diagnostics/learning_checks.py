"""Runs `learn` on synthetic signs that are new to the starter."""

import time
from collections.abc import Iterator

from rtiod.continual.learn import UpdateRejectedError, learn
from rtiod.data.synthetic.route import write_new_signs
from rtiod.diagnostics.context import DiagnosticContext
from rtiod.diagnostics.timing import CheckResult
from rtiod.training.hardware import detect_hardware
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.export_cache import compute_model_key


def check_update(mode: str, context: DiagnosticContext) -> Iterator[CheckResult]:
    """The acceptance test may reject so short a run, so the check fails only on a recall below one half."""
    if not (labels := context.work_directory / "signs.json").exists():
        write_new_signs(labels, images=2 * context.call_count)
    directory, steps = context.open_model(mode), None if mode == "instant" else context.training_steps
    parent, start_time = directory.read_version(), time.perf_counter()
    try:
        report = learn(labels, directory.path, mode, steps=steps)
    except UpdateRejectedError as rejection:
        report = rejection.report
    milliseconds = 1000 * (time.perf_counter() - start_time)
    taught = [row for row in report.rows if row.taught]
    detected_count, box_count = sum(row.found for row in taught), sum(row.boxes for row in taught)
    training = f"{steps} steps on {detect_hardware().device}" if steps else "no training"
    detail = f"it detects {detected_count} of {box_count} new signs after {training}"
    if 2 * detected_count < max(box_count, 1):
        raise RtiodError(detail)
    if not steps and compute_model_key(directory.read_version(report.version).manifest) != compute_model_key(
        parent.manifest
    ):
        raise RtiodError("an instant update needs a new engine")
    yield CheckResult(detail, {"the update": milliseconds})
