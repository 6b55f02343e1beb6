"""Drawn signs and drives."""
