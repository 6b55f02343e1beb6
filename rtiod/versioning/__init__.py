"""A network becomes a stored version, and a version becomes a checked export."""
