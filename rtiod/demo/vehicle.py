"""One vehicle of the demo: a real `rtiod serve` process, and a client of its HTTP API."""

import json
import os
import re
import subprocess
import time
from collections import deque
from collections.abc import Collection, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from http.client import HTTPConnection
from pathlib import Path
from threading import Thread
from typing import Any
from urllib.parse import urlsplit

from rtiod.data.dataset import LabelledImage
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.fleet.signing import KEY_VARIABLE
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.updates.jobs import Job
from rtiod_runtime.utils.images import encode_image
from rtiod_runtime.utils.subprocesses import build_rtiod_command, describe_process_failure
from rtiod_runtime.web.listener import TOKEN_VARIABLE, WRITE_TOKEN_VARIABLE
from rtiod_runtime.web.schemas import Guide

_POLL_SECONDS = 0.1
_REPLICATION_TIMEOUT_SECONDS = 60


@dataclass(frozen=True)
class Vehicle:
    url: str
    directory: ModelDirectory

    def show_guide(self, guide: Guide) -> None:
        self._send_request("PUT", "/guide", guide.model_dump())

    def teach_class(self, name: str, label: int, frames: Sequence[LabelledImage]) -> None:
        """Teach the boxes of `label` in `frames` as the page would, and wait until the update is accepted."""
        boxes = []
        for frame in frames:
            if len(xyxy := frame.xyxy[frame.labels == label]):
                clip_id = self._send_request("POST", "/clips/upload", encode_image(frame.read()))["id"]
                boxes += [{"clip": clip_id, "box": box} for box in xyxy.tolist()]
        job = Job(**self._send_request("POST", "/teach", {"class": name, "boxes": boxes}))
        while job.state in ("waiting", "running"):
            time.sleep(_POLL_SECONDS)
            job = Job(**self._send_request("GET", f"/jobs/{job.id}"))
        if job.state != "done":
            raise RtiodError(f"the demo could not teach {name!r}: {job.message}")

    def wait_for_classes(self, names: Collection[str]) -> Version:
        """Return the version that the stream serves, once it has all of `names`."""
        deadline = time.monotonic() + _REPLICATION_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            version = self.directory.read_version(self._send_request("GET", "/health")["model_version"])
            if set(names) <= set(version.manifest.class_names):
                return version
            time.sleep(_POLL_SECONDS)
        raise RtiodError("the demo's second vehicle did not receive the classes; `rtiod doctor` checks the setup")

    def _send_request(self, method: str, path: str, body: object = None) -> Any:
        content = body if isinstance(body, bytes | None) else json.dumps(body)
        headers = {"Content-Type": "image/jpeg" if isinstance(body, bytes) else "application/json"}
        with closing(HTTPConnection(urlsplit(self.url).netloc)) as connection:
            connection.request(method, path, content, headers)
            response = connection.getresponse()
            document = json.loads(response.read() or "null")
        if response.status >= 400 and path != "/health":  # which answers 503 until the first frame
            raise RtiodError(f"the demo's server refused {path}: {document['detail']}")
        return document


@contextmanager
def run_vehicle(video_path: Path, model_path: Path, fleet_key: str, options: Sequence[str]) -> Iterator[Vehicle]:
    """The vehicle's id is the name of `model_path`. If this process dies, the closed output pipe ends the child."""
    options = [f"--model={model_path}", f"--vehicle-id={model_path.name}", "--loop", "--realtime", *options]
    with subprocess.Popen(
        build_rtiod_command("serve", video_path.name, "--backend=cpu", *options),
        cwd=video_path.parent,
        # The tokens of the user's real server must not lock this one, which has only a temporary model.
        env=os.environ | {TOKEN_VARIABLE: "", WRITE_TOKEN_VARIABLE: "", KEY_VARIABLE: fleet_key},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    ) as child:
        assert child.stdout and child.stderr
        try:
            _discard_lines(child.stdout)
            line = ""
            for line in child.stderr:
                if match := re.search(r"http://\S+", line):
                    _discard_lines(child.stderr)
                    yield Vehicle(match[0], ModelDirectory(model_path))
                    return
            raise RtiodError(describe_process_failure(child.wait(), line))
        finally:
            child.terminate()
            child.wait()


def _discard_lines(lines: Iterator[str]) -> None:
    Thread(target=deque, args=(lines, 0), daemon=True).start()
