"""Loaders for pretrained weights."""
