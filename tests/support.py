"""Helpers that several test files share."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import pytest

from rtiod.cli import main

ROOT = Path(__file__).parents[1]
DATA = ROOT.parent / "shared" / "data"
STORED_MODELS = ROOT / "tests/models"
SIGNS = ["stop", "speed limit 50", "keep right"]  # the classes in the `frames` fixture
needs_data = pytest.mark.skipif(not DATA.is_dir(), reason=f"the real data is not at {DATA}")


def build_command(*arguments):
    return [sys.executable, "-m", "rtiod", *map(str, arguments)]


def find_program(name):
    """Return the path of a program that `./run test` installs. If it is missing, skip, or in CI fail."""
    path = shutil.which(name) or shutil.which(name, path="/usr/sbin")
    if not path and not os.environ.get("CI"):
        pytest.skip(f"{name} is not installed")
    assert path, f"{name} is not installed"
    return path


def run_cli(*arguments):
    """Return (exit status, stdout, stderr). Commands run in this process, which avoids importing torch again."""
    if arguments[0] == "serve":  # it installs signal handlers
        result = subprocess.run(build_command(*arguments), capture_output=True, text=True, timeout=200)
        return result.returncode, result.stdout, result.stderr
    with (
        redirect_stdout(io.StringIO()) as stdout,
        redirect_stderr(io.StringIO()) as stderr,
        patch("sys.argv", ["rtiod", *map(str, arguments)]),
        pytest.raises(SystemExit) as exit_info,
    ):
        main()
    return exit_info.value.code, stdout.getvalue(), stderr.getvalue()


def run_rtiod(*arguments):
    """Run a command that must succeed, and return its standard output."""
    status, stdout, stderr = run_cli(*arguments)
    assert not status, stderr
    return stdout


def run_failing(*arguments):
    """Run a command that must fail, and return its one line of error."""
    status, _, stderr = run_cli(*arguments)
    assert status
    (line,) = (line for line in stderr.splitlines() if line.startswith("Error: "))
    assert stderr.endswith(f"{line}\n")
    return line


@dataclass
class ServeProcess:
    process: subprocess.Popen
    directory: Path

    def read_records(self):
        path = self.directory / "out.jsonl"
        return parse_json_lines(path.read_text()) if path.exists() else []

    def read_log(self):
        return (self.directory / "log").read_text()

    def wait_for_url(self):
        wait_until(lambda: "the API are at" in self.read_log() or self.process.poll())
        return re.search(r"the API are at (\S+)", self.read_log())[1]


@contextmanager
def start_serve(directory, *arguments, **environment):
    """Run `rtiod serve`; on exit, assert that SIGTERM ends it with status 0."""
    with (directory / "log").open("w") as log:
        arguments = build_command("serve", *arguments, "--out", directory / "out.jsonl")
        server = ServeProcess(subprocess.Popen(arguments, stderr=log, env=os.environ | environment), directory)
    try:
        yield server
        server.process.terminate()
        assert server.process.wait(30) == 0
    finally:
        server.process.kill()
        print(server.read_log())


def parse_json_lines(text):
    """Parse complete lines only, so that a file can be read while it is written."""
    return [json.loads(line) for line in text.split("\n")[:-1]]


def read_directory_contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"the condition was still false after {seconds} s"
        time.sleep(0.05)
