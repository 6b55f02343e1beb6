"""The state of one `read_labels` call: its options, the files that it opened, its notes and its errors."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal
from xml.etree.ElementTree import Element

from defusedxml import DefusedXmlException, ElementTree

from rtiod.data.parsing import parse_json
from rtiod_runtime.errors import RtiodError

MAX_FILE_BYTES = 1 << 30
MAX_XML_BYTES = 8 << 20  # XML parses slowly, into many times its size
_MAX_LISTED_PROBLEMS = 5

Split = Literal["train", "val"]


class LabelsError(RtiodError):
    """The message lists the first few problems of each kind; `problems` has all of them."""

    def __init__(self, message: str, problems: list[str]) -> None:
        super().__init__(message)
        self.problems = problems


@dataclass
class ReadContext:
    split: Split = "train"
    image_directory: Path | None = None  # from --images
    # rtiod wrote these labels: any fault is corruption, and class names are used verbatim.
    is_stored: bool = False
    files: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # about skipped or repaired items
    _problems: dict[str, list[str]] = field(default_factory=dict)  # causes, by remedy

    def add_problem(self, cause: str, remedy: str) -> None:
        """Record an error for `raise_problems`, so that one run reports all errors."""
        self._problems.setdefault(remedy, []).append(cause)

    def report_faults(self, faults: Sequence[tuple[str, str]], max_count: float, outcome: str) -> None:
        """Report up to `max_count` (cause, remedy) faults as a note. More indicate a misread format, and are errors."""
        if self.is_stored or len(faults) > max_count:
            for cause, remedy in faults:
                self.add_problem(cause, remedy)
        elif faults:
            self.notes.append(f"{outcome}: {_join_first_few([cause for cause, _ in faults])}.")

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record an RtiodError as a problem and continue with the next file."""
        try:
            yield
        except RtiodError as error:
            self.add_problem(*split_error_message(error))

    def raise_problems(self, source: Path) -> None:
        if not self._problems:
            return
        message = ". Also, ".join(
            f"{_join_first_few(causes, ', which `rtiod check` lists')}; {remedy}"
            for remedy, causes in self._problems.items()
        )
        problems = [f"{cause}; {remedy}" for remedy, causes in self._problems.items() for cause in causes]
        raise LabelsError(message if message.startswith(f"{source} ") else f"{source}: {message}", problems)

    def read_bytes(self, path: Path, limit: int = MAX_FILE_BYTES) -> bytes:
        try:
            if path.stat().st_size > limit:
                raise RtiodError(f"{path} is over {limit >> 20} MB; split it or drop its masks")
            self.files.append(path)
            return path.read_bytes()
        except OSError as error:
            raise RtiodError(f"{path} cannot be read ({error.strerror}); check the path") from None

    def read_text(self, path: Path, limit: int = MAX_FILE_BYTES) -> str:
        try:
            return self.read_bytes(path, limit).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise RtiodError(f"{path} is not UTF-8 text; save it as UTF-8") from None

    def read_lines(self, path: Path) -> list[str]:
        """Return the stripped, non-empty lines."""
        return [line for line in map(str.strip, self.read_text(path).splitlines()) if line]

    def read_json(self, path: Path) -> Any:
        return parse_json(self.read_text(path), str(path))

    def read_xml(self, path: Path) -> Element:
        try:
            return ElementTree.fromstring(self.read_bytes(path, MAX_XML_BYTES))
        except (ElementTree.ParseError, DefusedXmlException, ValueError, LookupError) as error:
            raise RtiodError(f"{path} is not plain XML ({error}); correct it, or export it again as UTF-8") from None


def split_error_message(error: RtiodError) -> tuple[str, str]:
    cause, _, remedy = str(error).rpartition("; ")
    return cause, remedy


def _join_first_few(causes: Sequence[str], suffix: str = "") -> str:
    remaining = len(causes) - _MAX_LISTED_PROBLEMS
    return ", ".join(causes[:_MAX_LISTED_PROBLEMS]) + (f" and {remaining} more{suffix}" if remaining > 0 else "")
