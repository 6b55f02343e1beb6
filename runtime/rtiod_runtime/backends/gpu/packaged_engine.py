"""TensorRT engines of the ONNX graphs that ship with rtiod, kept in the user's cache."""

from pathlib import Path

from platformdirs import user_cache_path

from rtiod_runtime.backends.gpu import engines
from rtiod_runtime.backends.onnx import fold_constants
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.model_store.export_cache import FailureRecord
from rtiod_runtime.utils.backend_config import BackendConfig
from rtiod_runtime.utils.files import compute_digest, write_atomically
from rtiod_runtime.utils.gpu_device import get_gpu_fingerprint
from rtiod_runtime.utils.progress import console


def read_or_build_engine(path: Path) -> bytes:
    """Return the FP32 engine of the graph at `path`, building it on first use."""
    content = b"".join(file.read_bytes() for file in (path, *sorted(path.parent.glob("*.bin"))))
    key = compute_digest(content + get_gpu_fingerprint(BackendConfig("tensorrt", "fp32")).encode())
    engine_path, failure = user_cache_path("rtiod", ensure_exists=True) / f"{key}.engine", FailureRecord(key)
    if not engine_path.exists():
        if reason := failure.read():
            raise RtiodError(reason)
        console.print(f"Building a TensorRT engine for {path.name}; this happens once, and can take minutes.")
        try:
            # TensorRT rejects integer weights behind a Cast, and 10.3 a strongly typed LayerNormalization.
            plan = engines.build_engine(fold_constants(path), strongly_typed=False)
        except RtiodError as error:
            failure.write(str(error))
            raise
        write_atomically(engine_path, plan)
    return engine_path.read_bytes()
