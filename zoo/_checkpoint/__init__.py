"""Checkpoints, on Orbax."""
