"""Checks that a model computes on every mesh what it computes on one device."""

import importlib
from typing import TYPE_CHECKING, Any

from zoo.testing._equivalence import assert_same_outputs, assert_same_training

if TYPE_CHECKING:
    from zoo.testing import strategies

__all__ = ["assert_same_outputs", "assert_same_training", "strategies"]


def __getattr__(name: str) -> Any:
    if name == "strategies":  # needs Hypothesis, which the assertions do not
        return importlib.import_module("zoo.testing.strategies")
    raise AttributeError(f"module 'zoo.testing' has no attribute {name!r}")
