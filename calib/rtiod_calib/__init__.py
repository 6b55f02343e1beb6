"""Measurements of a model: latency, agreement between backends, INT8 ranges and score thresholds."""
