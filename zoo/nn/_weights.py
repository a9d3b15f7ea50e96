"""What the layers' weights have in common: initial values, and biases."""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._sharding import REPLICATED, Split, split_of


def init_weight_and_bias(
    key: PRNGKeyArray, shape: tuple[int, ...], use_bias: bool, std: float | None, dtype: Any
) -> tuple[Float[Array, "out ..."], Float[Array, " out"] | None]:
    """Uniform, as in Equinox; or with `std`, a normal weight and a bias of zeros."""
    keys, limit = jax.random.split(key), 1 / math.sqrt(math.prod(shape[1:]))
    if std is None:
        weight = jax.random.uniform(keys[0], shape, minval=-limit, maxval=limit)
        bias = jax.random.uniform(keys[1], shape[:1], minval=-limit, maxval=limit)
    else:
        weight, bias = scaled_normal(keys[0], shape, std), jnp.zeros(shape[:1])
    dtype = dtype or weight.dtype
    return weight.astype(dtype), bias.astype(dtype) if use_bias else None


def scaled_normal(key: PRNGKeyArray, shape: tuple[int, ...], std: float) -> Float[Array, "..."]:
    # The clip changes no value. It keeps the compiler from merging std with the constant inside
    # `normal`, which would round differently under jit than outside it.
    return std * jnp.clip(jax.random.normal(key, shape), -100, 100)


def output_split(split: Split) -> Split:
    """The split of a layer's output features, given its weight's. fsdp splits only storage."""
    if split.groups and "tensor" in split.groups[0]:
        return Split("tensor", unit=split.unit)
    return Split(None)


def bias_split(layer: Any) -> Split:
    """For a layer with `weight` and `split_bias`."""
    split = output_split(split_of(layer, "weight"))
    return split if layer.split_bias and any(split.axes) else REPLICATED


def float_type_of(layer: Any) -> Any:
    """That of its weight, in which a dense layer computes."""
    return next(x.dtype for x in jax.tree.leaves(layer) if jnp.issubdtype(x.dtype, jnp.inexact))
