import os
import subprocess
import sys
from pathlib import Path

import pytest

from rtiod_runtime.model_store.directory import ModelDirectory
from support import (
    ROOT,
    STORED_MODELS,
    build_command,
    find_program,
    parse_json_lines,
    read_directory_contents,
    run_rtiod,
)


def test_writers_killed_leave_a_valid_model():
    script = ROOT / "tests/power_cuts.py"
    output = subprocess.check_output([sys.executable, script, "--moments", "7", "--workers", "1"], text=True)
    assert output.count("whole after") == 7


def test_add_copy_syncs_every_file_before_renaming(tiny, monkeypatch):
    synced, renamed = set(), []
    monkeypatch.setattr(os, "fsync", lambda descriptor: synced.add(os.fstat(descriptor).st_ino))
    replace = Path.replace

    def checked_replace(partial, path):
        assert {each.stat().st_ino for each in (partial, *partial.rglob("*"))} <= synced
        assert all(earlier.parent.stat().st_ino in synced for earlier in renamed)
        renamed.append(path)
        return replace(partial, path)

    monkeypatch.setattr(Path, "replace", checked_replace)
    ModelDirectory(tiny).add_copy(tiny / "versions/0002")
    assert [path.name for path in renamed] == ["0003", "current"]


def test_learn_disk_full_changes_nothing(tiny, labels, monkeypatch):
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")  # Python before 3.12.8 would keep truncated .pyc files
    run_rtiod("export", "--model", tiny)
    before = read_directory_contents(tiny)
    arguments = build_command("learn", "--new-classes", labels, "--model", tiny, "--mode", "branch", "--steps", 1)
    result = subprocess.run([find_program("prlimit"), "--fsize=20000", *arguments], capture_output=True, text=True)
    assert result.returncode
    assert str(tiny) in result.stderr.splitlines()[-1]
    assert "free space" in result.stderr.splitlines()[-1]
    assert read_directory_contents(tiny) == before


def test_directory_read_only_serves_and_refuses_changes(tiny):
    subprocess.run(["chmod", "-R", "a-w", tiny], check=True)
    # Root would write all the same.
    prefix = [find_program("setpriv"), "--bounding-set=-dac_override"] if os.geteuid() == 0 else []
    before = read_directory_contents(tiny)
    try:
        output = subprocess.check_output(
            [*prefix, *build_command("detect", STORED_MODELS / "frame.png", "--model", tiny)], text=True
        )
        assert parse_json_lines(output)[0]["model_version"] == 2
        refused = subprocess.run([*prefix, *build_command("rollback", "--model", tiny)], capture_output=True, text=True)
        assert "is read-only" in refused.stderr
        assert read_directory_contents(tiny) == before
    finally:
        subprocess.run(["chmod", "-R", "u+w", tiny], check=True)


@pytest.mark.parametrize("damaged", ["current", "versions/0002/manifest.json"])
def test_rollback_damaged_current_version_succeeds(damaged, tiny):
    (tiny / damaged).write_bytes(bytes(40))
    run_rtiod("rollback", "--model", tiny, "--to", 1)
    assert "1 *" in run_rtiod("history", "--model", tiny)
