"""Weights held as integers."""
