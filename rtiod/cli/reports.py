"""Prints the acceptance test's report."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from rtiod.cli.tables import print_table
from rtiod_runtime.errors import escape_unprintable

if TYPE_CHECKING:
    from rtiod_runtime.model_store.report import Report


def print_update(update: Callable[[], "Report"], as_json: bool) -> None:
    """Run an update and print its report, whether it is accepted or rejected."""
    from rtiod_runtime.acceptance.commit import UpdateRejectedError

    try:
        report = update()
    except UpdateRejectedError as rejection:
        _print_report(rejection.report, as_json)
        raise
    _print_report(report, as_json)
    if not as_json:
        print(f"Version {report.version} is current" + (f", by the {report.step} step." if report.step else "."))


def _print_report(report: "Report", as_json: bool) -> None:
    if as_json:
        print(report.to_json())
        return
    for header, *rows in report.format_tables():
        print_table(header, rows)
        print()
    for line in (*(f"Not checked: {gap}." for gap in report.unchecked), *report.warnings):
        print(escape_unprintable(line))
    if report.pruned_versions:
        print(f"Removed old versions: {', '.join(map(str, report.pruned_versions))}. --keep-versions keeps more.")
    if report.page:
        print(f"The report is at {report.page}")
