"""Dependency-free helpers: files, progress, subprocesses, text rendering."""
