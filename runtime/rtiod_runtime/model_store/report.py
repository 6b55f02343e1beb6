"""The acceptance test's report, which `learn --json` prints and the model directory stores with each version."""

import json
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field, ValidationError

from rtiod_runtime import DEFAULT_THRESHOLD
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.version import Version

Step = Literal["instant", "branch", "full"]
Table = list[tuple[str, ...]]  # the first row is the header


class ClassResult(BaseModel):
    """One class on one set of examples, at the thresholds of serving."""

    name: str
    class_id: str = ""  # empty in reports of formats 1 to 3
    taught: bool  # by this update
    step: Step | None = None  # that taught it
    checked_on: str
    boxes: int
    found: int
    missed: int
    false: int
    found_before: int  # by the parent
    false_before: int
    found_best: int | None = None  # by any earlier version; only for a set that all versions are scored on
    confused_with: str | None = None  # the class most often reported for its objects
    threshold: float

    @property
    def f1(self) -> float:
        return 2 * self.found / max(1, self.boxes + self.found + self.false)

    @property
    def baseline(self) -> int:
        return self.found_best or self.found_before

    @property
    def is_changed(self) -> bool:
        return (self.found, self.false) != (self.found_before, self.false_before)

    def format_cells(self) -> tuple[str, ...]:
        found, false = (
            f"{now} (was {before})" if now != before and (before or not self.taught) else str(now)
            for now, before in ((self.found, self.found_before), (self.false, self.false_before))
        )
        seen_as = self.confused_with and f"seen as {self.confused_with}"
        threshold = self.taught and self.threshold != DEFAULT_THRESHOLD and f"threshold {self.threshold:.2f}"
        note = "; ".join(part for part in (self.step, threshold, seen_as) if part)
        return self.name, found, str(self.missed), false, note


class Report(BaseModel):
    version: int
    parent: int | None
    model_id: str
    source: str
    created: str
    step: Step | None  # None if there was nothing to learn
    reason: str | None = None  # why the version was rejected, as "cause; remedy"
    warnings: list[str] = []
    unchecked: list[str] = []  # what the acceptance test had no examples for
    rows: list[ClassResult] = []
    page: Path | None = None
    figures_html: str = Field(default="", exclude=True, repr=False)  # the page's thumbnails
    pruned_versions: list[int] = Field(default=[], exclude=True)

    @classmethod
    def create_untested(cls, version: Version, source: str) -> "Report":
        """Return the report of a command that had nothing to evaluate and left `version` current."""
        manifest = version.manifest
        return cls(
            version=version.number,
            parent=manifest.parent,
            model_id=manifest.model_id,
            source=source,
            created=manifest.provenance.created,
            step=None,
        )

    def to_json(self) -> str:
        return json.dumps(self.model_dump() | {"page": self.page and str(self.page)})

    def format_tables(self) -> Iterator[Table]:
        """Yield a table for each set of examples: the taught and the changed classes, then the others in one row."""
        for check in dict.fromkeys(row.checked_on for row in self.rows):
            rows = [row for row in self.rows if row.checked_on == check]
            table: Table = [(f"On {check}", "Found", "Missed", "False", "Note")]
            table += [row.format_cells() for row in rows if row.taught or row.is_changed]
            if counts := [(row.found, row.missed, row.false) for row in rows if not (row.taught or row.is_changed)]:
                found, missed, false = (str(sum(column)) for column in zip(*counts, strict=True))
                table.append((f"{len(counts)} unchanged", found, missed, false, ""))
            yield table


def read_report(directory: ModelDirectory, number: int) -> Report | None:
    with suppress(OSError, ValidationError):
        return Report.model_validate_json(directory.get_report_path(number, ".json").read_bytes())
    return None


def read_rejection_reason(directory: ModelDirectory, number: int) -> str | None:
    if report := read_report(directory, number):
        return report.reason
    path = directory.get_report_path(number, ".txt")  # formats 1 and 2 stored only this
    return path.read_text("utf-8", "replace") if path.is_file() else None
