"""Texts and conversations, and their tokens."""
