"""The acceptance test: compares an update with its parent as both would be served, and commits it."""
