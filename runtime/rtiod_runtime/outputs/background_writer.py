"""Optional writes, which must neither delay nor stop the stream."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.progress import print_message


class BackgroundWriter:
    """Writes to `path` on one thread. A failure, such as a full disk, is printed when its cause changes."""

    def __init__(self, path: Path) -> None:
        self._path, self._executor, self._failure = path, ThreadPoolExecutor(1), ""

    def submit(self, write: Callable[[], None]) -> Future[None]:
        return self._executor.submit(self._run_write, write)

    def close(self) -> None:
        self._executor.shutdown()

    def _run_write(self, write: Callable[[], None]) -> None:
        try:
            write()
        except (OSError, RtiodError) as error:
            if self._failure != (failure := getattr(error, "strerror", None) or str(error)):
                print_message(f"{self._path} cannot be written: {failure}")
                self._failure = failure
