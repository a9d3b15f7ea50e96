"""Sharding-aware layers. Each takes one example and is an ordinary Equinox module."""

from zoo.nn._linear import Linear

__all__ = ["Linear"]
