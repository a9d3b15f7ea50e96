"""Experts, each working on its own tokens."""
