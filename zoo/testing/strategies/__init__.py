"""Hypothesis strategies: whole cases that a mesh really splits, and their ingredients."""

import importlib.util

if importlib.util.find_spec("hypothesis") is None:
    raise ImportError("zoo.testing.strategies needs Hypothesis: pip install hypothesis")

from zoo.testing.strategies._case import Case, Chain, loss_fn
from zoo.testing.strategies._cases import families, layers, models, with_trainer_options
from zoo.testing.strategies._ingredients import dtypes, meshes, optimizers, sizes, splits

__all__ = [
    "Case",
    "Chain",
    "dtypes",
    "families",
    "layers",
    "loss_fn",
    "meshes",
    "models",
    "optimizers",
    "sizes",
    "splits",
    "with_trainer_options",
]
