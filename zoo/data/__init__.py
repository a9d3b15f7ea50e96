"""Sources of examples, and batches of them."""

from zoo.data._batches import batches
from zoo.data._load import load

__all__ = ["batches", "load"]
