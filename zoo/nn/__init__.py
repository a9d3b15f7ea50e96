"""Sharding-aware layers. Each takes one example and is an ordinary Equinox module."""

from zoo.nn._attention import Attention, KVCache
from zoo.nn._block import Block
from zoo.nn._conv import Conv2d
from zoo.nn._experts import MixtureOfExperts
from zoo.nn._feed_forward import FeedForward
from zoo.nn._linear import Linear
from zoo.nn._norm import BatchNorm, LayerNorm, RMSNorm, store_statistics
from zoo.nn._parts import HasAuxiliaryLoss
from zoo.nn._rotary import Rotary
from zoo.nn._stack import Stack
from zoo.nn._vocabulary import Embedding, OutputHead

__all__ = [
    "Attention",
    "BatchNorm",
    "Block",
    "Conv2d",
    "Embedding",
    "FeedForward",
    "HasAuxiliaryLoss",
    "KVCache",
    "LayerNorm",
    "Linear",
    "MixtureOfExperts",
    "OutputHead",
    "RMSNorm",
    "Rotary",
    "Stack",
    "store_statistics",
]
