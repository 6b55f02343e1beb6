"""Feature-fusion necks."""
