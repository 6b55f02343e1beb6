"""The stored model: versions, changes and their on-disk formats."""
