"""Teaches any object on the general network's frozen features, in NumPy."""
