"""Losses that say how many items they average over, so that accumulation is exact."""

from zoo.losses._labels import classification, multi_label, regression
from zoo.losses._language import (
    language_modeling,
    losses_of_tokens,
    next_token,
    sequence_to_sequence,
)

__all__ = [
    "classification",
    "language_modeling",
    "multi_label",
    "next_token",
    "regression",
    "sequence_to_sequence",
]
