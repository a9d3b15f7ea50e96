"""Model families."""

from zoo.models._mlp import MLP

__all__ = ["MLP"]
