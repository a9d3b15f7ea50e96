"""Attention over queries, keys and values."""
