"""Gradient training of a detection model."""
