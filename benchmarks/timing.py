"""One `rtiod` command's wall time and peak memory."""

import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile
from typing import NamedTuple

RTIOD = (sys.executable, "-m", "rtiod")
# A child starts with its parent's peak memory, so the parent must be a small process.
_LAUNCHER = """
import os, sys, time
started = time.monotonic()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[2], sys.argv[2:], os.environ), 0)
with open(sys.argv[1], "w") as file:
    print(time.monotonic() - started, usage.ru_maxrss / 1024, os.waitstatus_to_exitcode(status), file=file)
"""


class Run(NamedTuple):
    seconds: float
    megabytes: float
    status: float

    def __str__(self) -> str:
        return f"{self.seconds:.2f} s, {self.megabytes:.0f} MB{f', status {self.status:g}' if self.status else ''}"


def time_command(*arguments: object, output: int = 2) -> Run:
    """`output` is the file descriptor for all that the command prints."""
    with NamedTemporaryFile() as result:
        command = [sys.executable, "-c", _LAUNCHER, result.name, *RTIOD, *map(str, arguments)]
        subprocess.run(command, stdout=output, stderr=output, check=True)
        return Run(*map(float, Path(result.name).read_text().split()))
