"""Moves bytes between workers' memory. It knows nothing of models."""
