import os
import shutil
from functools import lru_cache
from importlib.util import find_spec
from pathlib import Path

import pytest
from filelock import FileLock
from hypothesis import settings

from rtiod import Detector
from rtiod.data.coco_writer import write_coco
from rtiod.data.synthetic.drive import Drive
from rtiod.data.synthetic.route import write_new_signs
from rtiod_runtime.backends import onnx as onnx_backend
from rtiod_runtime.model_store.manifest import ClassInfo
from rtiod_runtime.utils.images import write_image
from rtiod_runtime.utils.video_writer import VideoWriter
from support import SIGNS, STORED_MODELS, run_rtiod

settings.register_profile("quick", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def isolate_user_directories(tmp_path_factory):
    """Point the user's data and cache directories at temporary ones."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("home"))
    # Reuse the hub's existing downloads.
    os.environ.setdefault("HF_HOME", str(Path(os.environ.get("XDG_CACHE_HOME", Path.home() / ".cache"), "huggingface")))
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session", autouse=True)
def disable_thread_spinning():
    """Workers outnumber the cores, so a thread that spins while it waits takes time from another test."""
    create_session_options = onnx_backend.create_session_options

    def create_options_without_spinning(threads):
        options = create_session_options(threads)
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        return options

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(onnx_backend, "create_session_options", create_options_without_spinning)
        yield


@pytest.fixture(scope="session")
def compile_graph_cached():
    from rtiod_runtime.backends.openvino import compile_graph

    # One thread for each call: a second would spin while it waits, and a graph would compile for each thread count.
    compile_cached = lru_cache(maxsize=8)(compile_graph)
    return lambda graph, _threads: compile_cached(graph, 1)


@pytest.fixture(autouse=True)
def share_compiled_graphs(request, monkeypatch):
    """Compile the starter's graphs once in a worker, instead of for each copy of it. Backends stay separate."""
    if "exported_starter" in request.fixturenames and find_spec("openvino"):
        compile_graph = request.getfixturevalue("compile_graph_cached")
        monkeypatch.setattr("rtiod_runtime.backends.openvino.compile_graph", compile_graph)


@pytest.fixture(scope="session")
def build_once(tmp_path_factory):
    """Return `get(name, build)`, which calls `build(directory)` once for all xdist workers."""
    root = tmp_path_factory.getbasetemp()
    root = root.parent if "PYTEST_XDIST_WORKER" in os.environ else root

    def get(name, build):
        directory, marker = root / name, root / f"{name}.complete"
        with FileLock(root / f"{name}.lock"):
            if not marker.exists():
                shutil.rmtree(directory, ignore_errors=True)
                build(directory)
                marker.touch()
        return directory

    return get


@pytest.fixture(scope="session")
def exported_starter(build_once):
    """The starter with a filled export cache. Do not change it."""

    def build(directory):
        run_rtiod("init", "--model", directory / "model")
        run_rtiod("export", "--model", directory / "model")
        Detector(directory / "model")  # the default backend may need another export

    return build_once("exported-starter", build) / "model"


@pytest.fixture
def model(exported_starter, tmp_path):
    """A copy of the starter that the test may change."""
    return shutil.copytree(exported_starter, tmp_path / "model")


@pytest.fixture(scope="session")
def exported_tiny(build_once):
    def build(directory):
        Detector(shutil.copytree(STORED_MODELS / "format-1", directory / "model"))

    return build_once("exported-tiny", build) / "model"


@pytest.fixture
def tiny(exported_tiny, tmp_path):
    """A model too small to be accurate, for tests that do not depend on its detections."""
    return shutil.copytree(exported_tiny, tmp_path / "tiny")


@pytest.fixture(scope="session")
def frames():
    """Drawn frames of signs that the starter knows. The first shows a stop sign."""
    return [Drive(SIGNS[seed % 3 :] + SIGNS, SIGNS, seed).render_frame(1.0) for seed in range(12)]


@pytest.fixture(scope="session")
def labels(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("labels") / "known.json"
    write_coco(path, [ClassInfo(name=name) for name in SIGNS], frames)
    return path


@pytest.fixture(scope="session")
def photo(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("photo") / "stop.png"
    write_image(path, frames[0].read())
    return path


@pytest.fixture(scope="session")
def video(frames, tmp_path_factory):
    path = tmp_path_factory.mktemp("video") / "drive.mp4"
    with VideoWriter(path, 25) as writer:
        for frame in frames:
            writer.write(frame.read())
    return path


@pytest.fixture(scope="session")
def taught(exported_starter, build_once):
    """The starter after an instant update with two signs, whose source images were then deleted. Do not change it."""

    def build(directory):
        write_new_signs(directory / "images/signs.json", images=16)
        model = shutil.copytree(exported_starter, directory / "model")
        run_rtiod("learn", "--new-classes", directory / "images/signs.json", "--model", model, "--mode", "instant")
        shutil.rmtree(directory / "images")

    return build_once("taught-starter", build) / "model"
