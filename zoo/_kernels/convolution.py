"""The convolution, and pooling. Their tuned forms work with the channels last."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo._kernels.broadcast import add_bias
from zoo._kernels.cpu.convolutions import (
    Padding,
    convolve_on_cpus,
    depthwise_by_taps,
    with_channels_last,
)
from zoo._kernels.selector import select


def convolve(
    x: Float[Array, "in height width"],
    weight: Float[Array, "out in k k"],
    bias: Float[Array, " out"] | None,
    stride: int,
    padding: int | str,
    groups: int = 1,
) -> Float[Array, "out new_height new_width"]:
    """In the weight's precision. `padding` is a number of pixels, "SAME" or "VALID"."""
    if isinstance(padding, str):
        pads = tuple(jax.lax.padtype_to_pads(x.shape[1:], weight.shape[2:], (stride,) * 2, padding))
    else:
        pads = ((padding, padding),) * 2
    x = jnp.asarray(x, weight.dtype)
    if groups == 1:
        form = select(plain=_reference, cpu=convolve_on_cpus, accelerator=with_channels_last)
        return form(x, weight, bias, stride, pads)
    grouped = functools.partial(_reference, groups=groups)
    is_depthwise = groups == len(x) == len(weight)
    form = select(
        plain=grouped, cpu=depthwise_by_taps if is_depthwise else grouped, accelerator=grouped
    )
    return form(x, weight, bias, stride, pads)


def convolve_in_time(
    x: Float[Array, "in time"],
    weight: Float[Array, "out in k"],
    bias: Float[Array, " out"] | None,
    stride: int,
    padding: int | str,
    groups: int,
) -> Float[Array, "out new_time"]:
    """As `convolve`, in one dimension. It has no tuned form."""
    pads = padding if isinstance(padding, str) else [(padding, padding)]
    x = jnp.asarray(x, weight.dtype)[None]
    y = jax.lax.conv_general_dilated(x, weight, (stride,), pads, feature_group_count=groups)
    return add_bias(y[0], bias, axis=0)


def _reference(
    x: Array, weight: Array, bias: Any, stride: int, padding: Padding, groups: int = 1
) -> Array:
    y = jax.lax.conv_general_dilated(
        x[None], weight, (stride, stride), padding, feature_group_count=groups
    )
    return add_bias(y[0], bias, axis=0)


def relu_and_pool(x: Float[Array, "channels height width"]) -> Float[Array, "channels half half"]:
    """The mean of each 2x2 square, after a ReLU. An odd row or column is left out."""
    form = select(plain=_pool_reference, cpu=_pool_last, accelerator=_pool_last)
    return form(x, x.shape[1] // 2, x.shape[2] // 2)


def _pool_reference(x: Array, rows: int, columns: int) -> Array:
    x = jax.nn.relu(x)[:, : 2 * rows, : 2 * columns]
    return x.reshape(-1, rows, 2, columns, 2).mean((2, 4))


def _pool_last(x: Array, rows: int, columns: int) -> Array:
    """These transposes cancel those of the convolutions around it, with nothing between them."""
    x = jax.nn.relu(x.transpose(1, 2, 0))[: 2 * rows, : 2 * columns]
    return x.reshape(rows, 2, columns, 2, -1).mean((1, 3)).transpose(2, 0, 1)
