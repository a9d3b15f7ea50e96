"""Sharding-aware layers. Each takes one example and is an ordinary Equinox module."""

from zoo.nn._attention import Attention
from zoo.nn._block import Block
from zoo.nn._conv import Conv1d, Conv2d
from zoo.nn._cross_attention import CrossAttention
from zoo.nn._experts import MixtureOfExperts
from zoo.nn._feed_forward import FeedForward
from zoo.nn._kv_cache import KVCache
from zoo.nn._latent_attention import LatentAttention
from zoo.nn._linear import Linear
from zoo.nn._norm import BatchNorm, LayerNorm, RMSNorm, store_statistics
from zoo.nn._parts import HasAuxiliaryLoss
from zoo.nn._relative_bias import RelativeBias
from zoo.nn._residual import LayerScale
from zoo.nn._rotary import Rotary
from zoo.nn._routing import Routing
from zoo.nn._series import Series
from zoo.nn._stack import Stack
from zoo.nn._vocabulary import Embedding, OutputHead

__all__ = [
    "Attention",
    "BatchNorm",
    "Block",
    "Conv1d",
    "Conv2d",
    "CrossAttention",
    "Embedding",
    "FeedForward",
    "HasAuxiliaryLoss",
    "KVCache",
    "LatentAttention",
    "LayerNorm",
    "LayerScale",
    "Linear",
    "MixtureOfExperts",
    "OutputHead",
    "RMSNorm",
    "RelativeBias",
    "Rotary",
    "Routing",
    "Series",
    "Stack",
    "store_statistics",
]
