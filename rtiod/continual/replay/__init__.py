"""Replay: selects exemplars of old classes, and trains and scores on them."""
