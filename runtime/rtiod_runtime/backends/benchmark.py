"""Measures a backend's latency once per machine and architecture.

A child process measures, so that a slower or crashing backend leaves no library or CUDA error in this one.
"""

import subprocess
import sys
import timeit
from contextlib import suppress
from pathlib import Path
from statistics import median

import numpy as np
from platformdirs import user_cache_path

from rtiod_runtime.backends.factory import open_version
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.directory import ModelDirectory
from rtiod_runtime.model_store.export_cache import ExportCache
from rtiod_runtime.model_store.version import Version
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.files import write_atomically
from rtiod_runtime.utils.subprocesses import describe_process_failure

_TIMED_CALLS = 20
# The first entry of sys.path is the working directory, from which no code is loaded.
_PROGRAM = f"import sys; sys.path.pop(0); from {__name__} import print_latency; print_latency(*sys.argv[1:])"


def get_latency(directory: ModelDirectory, version: Version, config: BackendConfig) -> float:
    """Return the median milliseconds per frame, from the user's cache if it was measured before."""
    cache = ExportCache(directory, config)
    path = user_cache_path("rtiod") / f"{cache.compute_architecture_key(version.manifest)}.latency"
    if path.exists():
        return float(path.read_text())
    cache.read_or_create(version)
    if reason := (failure := cache.get_failure_record(version.manifest)).read():
        raise RtiodError(reason)
    try:
        milliseconds = measure_latency(directory, version, config)
    except RtiodError as error:
        if config.on_gpu:
            failure.write(str(error))
        raise
    with suppress(OSError):  # without a writable cache, the next start measures again
        path.parent.mkdir(parents=True, exist_ok=True)
        write_atomically(path, str(milliseconds).encode())
    return milliseconds


def measure_latency(directory: ModelDirectory, version: Version, config: BackendConfig) -> float:
    command = [sys.executable, "-c", _PROGRAM, str(directory.path), str(version.number), *config]
    child = subprocess.run(command, capture_output=True, text=True, stdin=subprocess.DEVNULL, check=False)
    if child.returncode:
        raise RtiodError(describe_process_failure(child.returncode, child.stderr))
    return float(child.stdout.split()[-1])


def print_latency(model_path: str, version_number: str, *config: str) -> None:
    """The child process's entry point."""
    directory = ModelDirectory.open(Path(model_path))
    version = directory.read_version(int(version_number))
    backend = open_version(directory, version, BackendConfig._make(config))
    preprocessing = version.manifest.preprocessing
    image = np.random.default_rng(0).integers(96, 160, (preprocessing.height, preprocessing.width, 3), np.uint8)
    print(1000 * median(timeit.repeat(lambda: backend(image), number=1, repeat=_TIMED_CALLS)))
