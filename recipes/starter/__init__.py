"""Trains the starter model that ships in the package. docs/starter.md has the command."""
