"""The findings of `doctor`, on the terminal and in a report file."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal, NamedTuple

from rtiod_runtime.errors import escape_unprintable
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.output_paths import FileKind, OutputGuard, match_prefix

_TITLE = "# rtiod doctor"
_MARKDOWN = FileKind("a report from doctor", (".md", ".txt", ""), match_prefix(_TITLE))
_JSON = FileKind("a report from doctor", (".json",), match_prefix('{\n "complete"'))


class Finding(NamedTuple):
    # absent: optional and not installed. skipped: a requirement is absent. stopped: it timed out.
    verdict: Literal["ok", "absent", "skipped", "stopped", "FAILED"]
    subject: str
    detail: str
    milliseconds: Mapping[str, float] = {}  # medians, by runner


class ReportFile:
    """Markdown or JSON, by its suffix. It is rewritten after each finding, so it survives an interruption."""

    def __init__(self, path: Path) -> None:
        self._path, self._kind = path, OutputGuard().claim(path, _MARKDOWN, _JSON)
        path.parent.mkdir(parents=True, exist_ok=True)

    def save(self, findings: list[Finding], complete: bool) -> None:
        if self._kind is _JSON:
            text = json.dumps({"complete": complete, "findings": [each._asdict() for each in findings]}, indent=1)
        else:
            rows = [
                f"| {each.subject} | {each.verdict} | {_escape_cell(each.detail)} | {', '.join(_format_times(each))} |"
                for each in findings
            ]
            ending = [] if complete else ["", "The run was stopped here."]
            text = "\n".join([_TITLE, "", "| | Verdict | Detail | Median times |", "|---|---|---|---|", *rows, *ending])
        write_atomically(self._path, f"{text}\n".encode())


def publish_findings(findings: Iterable[Finding], report: ReportFile | None = None) -> list[Finding]:
    """Print and save each finding as soon as it is produced."""
    published = []
    for finding in findings:
        published.append(finding)
        if report:
            report.save(published, complete=False)
        first = f"{finding.verdict:9}{finding.subject:21}{escape_unprintable(finding.detail)}"
        print(first, *(f"{'':30}{line}" for line in _format_times(finding)), sep="\n", flush=True)
    if report:
        report.save(published, complete=True)
    return published


def _format_times(finding: Finding) -> list[str]:
    return [
        f"{name} {milliseconds:.3g} ms" if milliseconds < 999 else f"{name} {milliseconds / 1000:.1f} s"
        for name, milliseconds in finding.milliseconds.items()
    ]


def _escape_cell(text: str) -> str:
    return escape_unprintable(text).replace("|", r"\|").replace("<", "&lt;")
