"""`--max-output-size`: an output is split into segments, and the oldest are deleted."""

import glob
from collections.abc import Iterable
from pathlib import Path

SEGMENTS_PER_LIMIT = 4


class SizeLimit:
    """Keeps the total size of finished files under `max_bytes` by deleting the oldest. `paths` is oldest first."""

    def __init__(self, max_bytes: int, paths: Iterable[Path] = ()) -> None:
        self._max_bytes = max_bytes
        self._sizes: dict[Path, int] = {}
        self._total_bytes = 0
        for path in paths:
            self.add(path)

    def add(self, path: Path) -> None:
        size = path.stat().st_size
        self._total_bytes += size - self._sizes.pop(path, 0)
        self._sizes[path] = size
        while self._total_bytes > self._max_bytes:
            oldest = next(iter(self._sizes))
            self._total_bytes -= self._sizes.pop(oldest)
            oldest.unlink(missing_ok=True)


def delete_oldest_segments(max_bytes: int, paths: Iterable[Path]) -> None:
    """Delete from the start of `paths` until the rest, with one more full segment, fit in `max_bytes`."""
    SizeLimit(max_bytes - max_bytes // SEGMENTS_PER_LIMIT, paths)


def find_numbered_files(path: Path, min_digits: int = 1) -> dict[int, Path]:
    """Return the existing `STEM.N.SUFFIX` siblings of `path` by N, ascending."""
    files = {}
    for sibling in path.parent.glob(f"{glob.escape(path.stem)}.*{glob.escape(path.suffix)}"):
        digits = sibling.name.removeprefix(f"{path.stem}.").removesuffix(path.suffix)
        if digits.isdecimal() and len(digits) >= min_digits:
            files[int(digits)] = sibling
    return dict(sorted(files.items()))
