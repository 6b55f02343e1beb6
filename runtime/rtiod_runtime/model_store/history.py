"""A model directory's versions, as `rtiod history` and the page list them."""

from contextlib import suppress

from pydantic import BaseModel

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.report import read_rejection_reason, read_report


class HistoryEntry(BaseModel):
    version: int
    current: bool = False
    model_id: str | None = None
    parent: int | None = None
    created: str = ""
    classes: int | None = None
    made_by: str = ""
    has_report: bool = False
    rejected: bool = False  # by the acceptance test; never the current version
    problem: str | None = None  # why it was rejected, or why it cannot be read
    warnings: list[str] = []


def read_history(directory: ModelDirectory) -> list[HistoryEntry]:
    current = None
    with suppress(RtiodError):  # the user needs the list to repair a damaged pointer
        current = directory.read_current_number()
    return [_read_entry(directory, number, number == current) for number in directory.list_version_numbers()]


def _read_entry(directory: ModelDirectory, number: int, current: bool) -> HistoryEntry:
    try:
        manifest = directory.read_version(number).manifest
    except RtiodError as error:
        return HistoryEntry(version=number, current=current, problem=str(error))
    report, reason = read_report(directory, number), None if current else read_rejection_reason(directory, number)
    return HistoryEntry(
        version=number,
        current=current,
        model_id=manifest.model_id,
        parent=manifest.parent,
        created=manifest.provenance.created,
        classes=len(manifest.classes),
        made_by=f"{manifest.provenance.action} {manifest.provenance.source}",
        has_report=directory.get_report_path(number).is_file(),
        rejected=bool(reason),
        problem=reason and f"rejected because {reason}",
        warnings=report.warnings if report else list(filter(None, [manifest.precision_note])),
    )
