"""Continuing prompts: with a cache where a model allows one, and otherwise by calling it."""
