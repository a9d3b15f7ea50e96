"""Sharding-aware layers. Each takes one example and is an ordinary Equinox module."""

from zoo.nn._attention import Attention
from zoo.nn._balancing import balancing_biases, counting_loads, rebalanced
from zoo.nn._block import Block
from zoo.nn._caching import (
    call_cached,
    has_cache,
    has_our_cache,
    has_own_cache,
    layers_in,
    new_cache,
    why_uncached,
)
from zoo.nn._conv import Conv1d, Conv2d
from zoo.nn._cross_attention import CrossAttention
from zoo.nn._delta_net import GatedDeltaNet
from zoo.nn._experts import MixtureOfExperts
from zoo.nn._feed_forward import FeedForward
from zoo.nn._heads import AbstractAttention
from zoo.nn._keys import split_key
from zoo.nn._kv_cache import KVCache
from zoo.nn._language_model import AbstractLanguageModel, has_standard_shape
from zoo.nn._latent_attention import LatentAttention
from zoo.nn._layer_embeddings import LayerEmbeddings, LayerInput
from zoo.nn._linear import Linear, is_new, mark_as_new, new_layers
from zoo.nn._norm import BatchNorm, LayerNorm, RMSNorm, name_statistics, store_statistics
from zoo.nn._parts import HasAuxiliaryLoss, call_part, is_tokenwise
from zoo.nn._positions import add_rows, default_positions, in_range_where_masked, positions_for
from zoo.nn._quantizing import bits_of, check_bits, dequantize, quantizable, quantize, with_weights
from zoo.nn._read_out_loss import TablePerShard, table_of, token_losses
from zoo.nn._relative_bias import RelativeBias
from zoo.nn._residual import LayerScale, dropped_at_random
from zoo.nn._rotary import Rotary, yarn_scale
from zoo.nn._routing import Routing
from zoo.nn._series import Series
from zoo.nn._short_conv import GatedShortConv, ShortConv
from zoo.nn._stack import Stack, with_remat
from zoo.nn._stock_tables import build_global_tables, has_global_tables
from zoo.nn._vocabulary import AbstractVocabulary, Embedding, OutputHead
from zoo.nn._weights import scaled_normal

# The other names above are for zoo's own packages.
__all__ = [
    "Attention",
    "BatchNorm",
    "Block",
    "Conv1d",
    "Conv2d",
    "CrossAttention",
    "Embedding",
    "FeedForward",
    "GatedDeltaNet",
    "GatedShortConv",
    "HasAuxiliaryLoss",
    "KVCache",
    "LatentAttention",
    "LayerEmbeddings",
    "LayerInput",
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
    "ShortConv",
    "Stack",
    "store_statistics",
]
