"""The timed checks of `rtiod doctor --gpu`, without a time limit, on your own frames, and for R50 too.

python benchmarks/gpu.py IMAGE_DIRECTORY [--preset r18 --preset r50]
"""

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory

from rtiod.diagnostics import speed_checks
from rtiod.diagnostics.context import DiagnosticContext
from rtiod.diagnostics.installation import inspect_installation
from rtiod.diagnostics.report import publish_findings
from rtiod.diagnostics.runner import CHECKS, run_checks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("images", type=Path)
    parser.add_argument("--preset", action="append", choices=("r18", "r50"), help="by default both")
    arguments = parser.parse_args()
    publish_findings(inspect_installation(requires_gpu=True))
    checks = {name: check for name, check in CHECKS.items() if name.startswith(("kernel", "starter"))}
    with TemporaryDirectory() as directory:
        for preset in arguments.preset or ("r18", "r50"):
            checks[f"{preset} frames"] = speed_checks.time_preset_frames
            checks[f"{preset} training"] = speed_checks.time_training_step
            context = DiagnosticContext(
                Path(directory), images=arguments.images, preset=preset, call_count=40, rounds=5
            )
            publish_findings(run_checks(checks, context))
            checks = {}


if __name__ == "__main__":
    main()
