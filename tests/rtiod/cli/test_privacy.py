"""Commands leak nothing: no unrequested connection, no telemetry file, no password in the process list."""

import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

from support import build_command, find_program, run_failing, wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs LD_PRELOAD and /proc")

RUN_COMMANDS = """
import json, sys
from rtiod.cli import main
for sys.argv[1:] in json.loads(sys.argv[1]):
    try:
        main()
    except SystemExit as exit:
        assert not exit.code, sys.argv
"""


@pytest.fixture
def offline_environment(tmp_path):
    library, source = tmp_path / "block_network.so", Path(__file__).with_name("block_network.cpp")
    subprocess.run([find_program("g++"), "-shared", "-fPIC", "-o", library, source, "-ldl"], check=True)
    (tmp_path / "home").mkdir()
    (tmp_path / "network.log").touch()
    # Libraries skip telemetry when they see CI or an opt-out, which users do not set.
    inherited = {name: os.environ[name] for name in ("PATH", "PYTHONPATH") if name in os.environ}
    paths = {"HOME": tmp_path / "home", "LD_PRELOAD": library, "NETWORK_LOG": tmp_path / "network.log"}
    return inherited | {name: str(path) for name, path in paths.items()}


def test_network_blocker_logs_connections(offline_environment, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        program = f"import socket; socket.create_connection({server.getsockname()})"
        assert subprocess.run([sys.executable, "-c", program], env=offline_environment, capture_output=True).returncode
    assert (tmp_path / "network.log").read_text().split() == ["connect"]


def test_commands_without_address_open_no_connection(offline_environment, model, labels, photo, video, tmp_path):
    commands = [
        ["check", labels],
        ["eval", "--data", labels],
        ["learn", "--new-classes", labels, "--mode", "instant"],
        ["pack", "--out", "changes.rtiod"],
        ["history"],
        ["rollback"],
        ["merge", "changes.rtiod"],
        ["export", "--out", "model.onnx"],
        ["serve", video, "--events", "events.csv", "--port", 0],
        ["classes", "add", "person"],
        ["detect", photo, "--backend", "onnx"],
    ]
    commands = [[*command, "--model", model] for command in commands]
    commands.append(["init", "--model", "new"])  # `train` is absent: it downloads the ImageNet backbone
    arguments = json.dumps([list(map(str, command)) for command in commands])
    subprocess.run([sys.executable, "-c", RUN_COMMANDS, arguments], env=offline_environment, cwd=tmp_path, check=True)
    assert (tmp_path / "network.log").read_text() == ""
    files = [path.relative_to(tmp_path / "home") for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert [path for path in files if "rtiod" not in path.parts] == []


def test_serve_passwords_leave_process_list(tiny):
    with socket.create_server(("127.0.0.1", 0)) as server:
        host = f"127.0.0.1:{server.getsockname()[1]}"
        pipeline = f"rtspsrc location=rtsp://{host}/a user-pw=hunter2 ! decodebin"
        command = build_command("serve", f"rtsp://me:hunter2@{host}/a", pipeline, f"--mqtt=mqtt://me:hunter2@{host}/b")
        with psutil.Popen([*command, "--model", tiny]) as process:
            try:
                wait_until(lambda: "".join(process.cmdline()).startswith("rtiod"))
                title = " ".join(process.cmdline()).strip()
            finally:
                process.kill()
    assert title == f"rtiod serve rtsp://{host}/a rtspsrc pipeline --mqtt=mqtt://{host}/b --model {tiny}"


def test_detect_address_is_rejected_without_its_password():
    error = run_failing("detect", "rtsp://me:hunter2@127.0.0.1/a")
    assert "rtsp://127.0.0.1/a is not a file" in error
