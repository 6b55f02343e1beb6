"""Replaces the weights of a TensorRT engine. Every call here is in both the 10.3 and the 11 API."""

import numpy as np
import onnx
import tensorrt
from onnx import numpy_helper

from rtiod_runtime.backends.gpu.engines import get_logger, load_engine
from rtiod_runtime.errors import RtiodError
from rtiod_runtime.utils.files import compute_digest


class RefitError(RtiodError):
    pass


def compute_refit_key(model: onnx.ModelProto) -> str:
    """Return a key that is equal for graphs that differ only in their weights' values, and so can share an engine."""
    weights = sorted((tensor.name, tensor.data_type, tuple(tensor.dims)) for tensor in model.graph.initializer)
    structure = (*model.graph.input, *model.graph.node)
    return compute_digest(repr(weights).encode() + b"".join(proto.SerializeToString() for proto in structure))


def get_refittable_weights(model: onnx.ModelProto) -> dict[str, np.ndarray]:
    """Return every initializer but the zero points, which are always 0."""
    weights = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return {name: np.ascontiguousarray(array) for name, array in weights.items() if array.dtype.kind == "f"}


def refit_engine(plan: bytes, model: onnx.ModelProto) -> bytes:
    """Return `plan` with the weights of `model`, which has the same refit key. No running engine is modified."""
    engine, weights = load_engine(plan), get_refittable_weights(model)
    refitter = tensorrt.Refitter(engine, get_logger())
    # The error from one stale weight could be too small for the comparison with torch to detect.
    if fixed_weights := weights.keys() - set(refitter.get_all_weights()):
        raise RefitError(f"TensorRT cannot refit {min(fixed_weights)}")
    for name, array in weights.items():
        if not refitter.set_named_weights(name, tensorrt.Weights(array)):
            raise RefitError(f"TensorRT rejects the new value of {name}")
    if refitter.get_missing_weights() or not refitter.refit_cuda_engine():
        raise RefitError("TensorRT could not complete the refit")
    return bytes(engine.serialize())
