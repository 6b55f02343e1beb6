"""Labelled images: reading them, and turning them into training canvases."""
