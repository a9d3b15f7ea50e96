"""Bidirectional text encoders."""
