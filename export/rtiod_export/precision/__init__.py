"""Graphs in FP16 and INT8."""
