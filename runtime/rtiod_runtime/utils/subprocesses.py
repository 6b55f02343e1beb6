"""Helpers for running `rtiod` as a child process, which isolates torch and any crash from the caller."""

import sys

# sys.path[0] is the working directory, which may contain an unrelated directory named rtiod.
_ENTRY_POINT = "import sys; sys.path.pop(0); from rtiod.cli import main; main()"


def build_rtiod_command(*arguments: str) -> list[str]:
    return [sys.executable, "-c", _ENTRY_POINT, *arguments]


def describe_process_failure(exit_status: int, stderr: str) -> str:
    """Return a one-line cause from a child's `exit_status` (negative for a signal) and the last line of `stderr`."""
    if exit_status < 0:
        return f"the process was killed by signal {-exit_status}; check the free memory"
    lines = stderr.strip().splitlines()
    return lines[-1].removeprefix("Error: ") if lines else f"the process exited with status {exit_status}"
