"""Faults planted in hand-written layers, to measure what the check finds."""
