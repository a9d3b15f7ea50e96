"""The dense layer."""

import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._errors import UsageError, check_count
from zoo._parallel.cpu import project
from zoo._sharding.annotations import param, split_of
from zoo._sharding.constraints import constrain, gathered
from zoo._sharding.split import REPLICATED, Split, check_split, rank_error


def initial(
    key: PRNGKeyArray, shape: tuple[int, ...], use_bias: bool, std: float | None, dtype: Any
) -> tuple[Float[Array, "out ..."], Float[Array, " out"] | None]:
    """A weight and a bias: uniform, as in Equinox, or with `std`, normal and zero."""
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


def along_last(vector: Float[Array, " dim"], x: Float[Array, "*any dim"]) -> Array:
    """`vector` at the rank of `x`.

    Broadcast to its shape, the gradient would be reduced over devices before the other
    dimensions were summed, which moves as many times more bytes.
    """
    return jnp.expand_dims(vector, range(x.ndim - 1))


def output_split(split: Split) -> Split:
    """The split of a layer's output features, given its weight's. fsdp splits only storage."""
    axes = tuple(axis for group in split.groups[:1] for axis in group if axis == "tensor")
    return Split(axes[0] if axes else None, unit=split.unit if axes else 1)


def bias_split(layer: Any) -> Split:
    """For a layer with `weight` and `split_bias`."""
    split = output_split(split_of(layer, "weight"))
    return split if layer.split_bias and any(split.axes) else REPLICATED


class Linear(eqx.Module):
    """`weight @ x + bias`, over the last dimension of `x`, in the precision of the weight.

    With `split=zoo.COLUMN` each device computes some of the outputs. With `zoo.ROW` each reads
    some of the inputs, and one all-reduce sums the results. The bias is replicated unless
    `split_bias`, which saves a column layer two small all-gathers in each Adam step.
    `init_std` draws the weight from a normal distribution and zeroes the bias.
    """

    weight: Float[Array, "out_features in_features"] = param(lambda self: self.split, ndim=2)
    bias: Float[Array, " out_features"] | None = param(bias_split, ndim=1)
    in_features: int = eqx.field(static=True)
    out_features: int = eqx.field(static=True)
    split: Split = eqx.field(static=True)
    split_bias: bool = eqx.field(static=True)

    def __init__(
        self,
        in_features: int,
        out_features: int,
        use_bias: bool = True,
        dtype: Any = None,
        *,
        split: Split = REPLICATED,
        split_bias: bool = False,
        init_std: float | None = None,
        key: PRNGKeyArray,
    ):
        check_count("in_features", in_features)
        check_count("out_features", out_features)
        shape = (out_features, in_features)
        if len(check_split(split, "split").axes) not in (0, 2):
            raise rank_error("The weight of a Linear", shape, split)
        self.weight, self.bias = initial(key, shape, use_bias, init_std, dtype)
        self.in_features, self.out_features = in_features, out_features
        self.split, self.split_bias = split, split_bias

    def __call__(
        self, x: Float[Array, "*any in_features"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*any out_features"]:
        if x.shape[-1:] != self.weight.shape[-1:]:
            raise UsageError(
                f"This Linear takes {self.weight.shape[-1]} features, but its input has shape "
                f"{x.shape}. The features must be the last dimension."
            )
        layer, split = gathered(self), split_of(self, "weight")
        y = project(x, layer.weight)
        if any(split.axes):
            y = constrain(y, output_split(split))
        return y if layer.bias is None else y + along_last(layer.bias, y)
