"""Learning new classes without forgetting the old ones."""
