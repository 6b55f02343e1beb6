"""Detection models in torch."""
