"""Exports a model: ONNX graphs, FP16 and INT8, TensorRT engines, the attention kernel and the torch-cuda backend."""
