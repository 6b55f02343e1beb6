"""The torch-cuda backend."""
