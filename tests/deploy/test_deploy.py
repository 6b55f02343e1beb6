import os
import re
import subprocess
import sys
from urllib.parse import urlsplit

import pytest

from rtsp import free_port
from support import ROOT, find_program, start_serve, wait_until

TOKEN = "0123456789abcdef"


def test_service_unit_passes_systemd_verify(tmp_path):
    unit = tmp_path / "rtiod.service"
    unit.write_text((ROOT / "deploy/rtiod.service").read_text().replace("/opt/rtiod/bin/rtiod", sys.executable))
    result = subprocess.run([find_program("systemd-analyze"), "verify", unit], capture_output=True, text=True)
    assert result.returncode == 0
    assert "rtiod.service" not in result.stderr
    assert "SupplementaryGroups=video render\n" in unit.read_text()


def test_dockerfile_images_have_user_and_health_check():
    _, _, *images = re.split(r"^FROM ", (ROOT / "Dockerfile").read_text(), flags=re.MULTILINE)
    assert len(images) == 3
    for image in images:
        assert {"USER", "VOLUME", "HEALTHCHECK"} <= {line.split()[0] for line in image.splitlines() if line}


@pytest.mark.parametrize("healthy", [True, False])
def test_health_check_status_follows_source(healthy, model, photo, tmp_path):
    source = [photo, "--loop", "--realtime"] if healthy else [f"rtsp://127.0.0.1:{free_port()}/down"]
    with start_serve(tmp_path, *source, "--model", model, "--port", 0, RTIOD_TOKEN=TOKEN) as server:
        check = [sys.executable, ROOT / "deploy/healthcheck.py", str(urlsplit(server.wait_for_url()).port)]
        wait_until(lambda: server.read_records() or not healthy)
        result = subprocess.run(check, env=os.environ | {"RTIOD_TOKEN": TOKEN}, capture_output=True)
    assert (result.returncode, result.stderr) == (int(not healthy), b"")
