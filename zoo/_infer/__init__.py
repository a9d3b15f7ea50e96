"""Splits from a trace: which dimensions go together, what splitting them costs, and a search."""
