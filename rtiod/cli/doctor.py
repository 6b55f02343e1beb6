"""`rtiod doctor`."""

import signal
import sys
import time
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

from typer import Option

from rtiod.diagnostics.report import Finding, ReportFile, publish_findings
from rtiod_runtime.errors import RtiodError


def doctor(
    gpu: Annotated[
        bool, Option("--gpu", help="Run and time every GPU path that the installed libraries allow.")
    ] = False,
    report: Annotated[Path | None, Option(metavar="FILE", help="Also write the findings, as .md or .json.")] = None,
    minutes: Annotated[float, Option(min=0.1, max=1440, help="The time limit of --gpu.")] = 15,
    check: Annotated[list[str] | None, Option(metavar="NAME", help="Run only this check of --gpu. Repeatable.")] = None,
) -> None:
    """Report what is installed, what is missing, and what works.

    Example: rtiod doctor --gpu --report gpu.md
    """
    deadline = time.monotonic() + 60 * minutes
    with closing(_generate_findings(gpu, check or [], deadline)) as generator:
        findings = publish_findings(generator, ReportFile(report) if report else None)
    if any(finding.verdict == "FAILED" for finding in findings):
        sys.exit(1)


def _generate_findings(gpu: bool, check_names: list[str], deadline: float) -> Generator[Finding, None, None]:
    from rtiod.diagnostics.installation import inspect_installation

    failed = False
    for finding in inspect_installation(requires_gpu=gpu):
        failed |= finding.verdict == "FAILED"
        yield finding
    if gpu and not failed:
        from rtiod.diagnostics.context import DiagnosticContext
        from rtiod.diagnostics.runner import CHECKS, run_checks

        if unknown_names := set(check_names) - CHECKS.keys():
            raise RtiodError(f"there is no check {min(unknown_names)!r}; choose from {', '.join(map(repr, CHECKS))}")
        checks = {name: CHECKS[name] for name in check_names or CHECKS}
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the worker and its files are cleaned up
        with TemporaryDirectory() as work_directory:
            yield from run_checks(checks, DiagnosticContext(Path(work_directory)), deadline)
