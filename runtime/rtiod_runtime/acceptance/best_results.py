"""Each class's best result on each fixed set of examples, so that many small regressions cannot add up."""

from collections.abc import Iterable
from pathlib import Path

from pydantic import RootModel, ValidationError

from rtiod_runtime.errors import RtiodError, describe_validation_error
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.report import ClassResult
from rtiod_runtime.utils.files import write_atomically


class BestResults(RootModel[dict[str, dict[str, tuple[int, int]]]]):
    """Maps a set's name and a class id to the class's number of boxes, and the most that any version found."""

    @classmethod
    def read(cls, directory: ModelDirectory) -> "BestResults":
        path = _get_path(directory)
        try:
            return cls.model_validate_json(path.read_bytes() if path.exists() else "{}")
        except ValidationError as error:
            raise RtiodError(f"{path} is damaged ({describe_validation_error(error)}); delete it") from None

    def write(self, directory: ModelDirectory) -> None:
        write_atomically(_get_path(directory), self.model_dump_json().encode())

    def annotate_result(self, row: ClassResult) -> ClassResult:
        """Return `row` with `found_best` set. A result on another number of boxes is not comparable."""
        box_count, found = self.root.get(row.checked_on, {}).get(row.class_id, (0, 0))
        return row.model_copy(update={"found_best": max(row.found_before, found if box_count == row.boxes else 0)})

    def record_results(self, rows: Iterable[ClassResult]) -> None:
        for row in rows:
            if row.found_best is not None and row.boxes:
                self.root.setdefault(row.checked_on, {})[row.class_id] = row.boxes, max(row.found, row.found_best)


def _get_path(directory: ModelDirectory) -> Path:
    return directory.path / "best-results.json"
