"""Refitting of TensorRT engines."""
