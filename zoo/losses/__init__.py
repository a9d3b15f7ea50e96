"""Losses that say how many items they average over, so that accumulation is exact."""

from zoo.losses._comparing import contrastive, distillation, preference, preference_reference
from zoo.losses._labels import classification, multi_label, regression
from zoo.losses._language import (
    language_modeling,
    losses_of_tokens,
    next_token,
    sequence_to_sequence,
)
from zoo.losses._tags import parts_of_tag, span_edges, tagging

__all__ = [
    "classification",
    "contrastive",
    "distillation",
    "language_modeling",
    "multi_label",
    "next_token",
    "preference",
    "preference_reference",
    "regression",
    "sequence_to_sequence",
    "tagging",
]
