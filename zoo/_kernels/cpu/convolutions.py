"""Convolutions with the channels last.

The CPU compiler has a fast kernel only for that layout, and converts others to it only outside
loops. Inside a scan, the gradients that JAX derives run about twenty times slower, so they are
written channels-last too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from zoo._kernels.broadcast import add_bias, widened
from zoo._kernels.gradient import with_gradient
from zoo._kernels.leading import Function, with_vmap_dimensions
from zoo._kernels.recompute import saving_only_inputs

Padding = tuple[tuple[int, int], ...]


def depthwise_by_taps(x: Array, weight: Array, bias: Any, stride: int, padding: Padding) -> Array:
    """Depthwise. For the kernel's gradient, the CPU compiler would pair all channels with all."""
    padded, taps = jnp.pad(widened(x).transpose(1, 2, 0), [*padding, (0, 0)]), weight.shape[2:]
    height, width = (size - count + 1 for size, count in zip(padded.shape, taps, strict=False))
    kernel = widened(weight)[:, 0].transpose(1, 2, 0)

    def add_row(total: Array, row: Array) -> tuple[Array, None]:
        band = jax.lax.dynamic_slice_in_dim(padded, row, height)[::stride]
        for column in range(taps[1]):
            total += band[:, column : column + width : stride] * kernel[row, column][None, None]
        return total, None

    zeros = jnp.zeros_like(padded[:height:stride, :width:stride])
    y, _ = jax.lax.scan(saving_only_inputs(add_row), zeros, jnp.arange(taps[0]))
    return add_bias(y.astype(x.dtype), bias).transpose(2, 0, 1)


def with_channels_last(x: Array, weight: Array, bias: Any, stride: int, padding: Padding) -> Array:
    y = _channels_last(x.transpose(1, 2, 0)[None], weight.transpose(2, 3, 1, 0), stride, padding)
    return add_bias(y[0], bias).transpose(2, 0, 1)


def convolve_on_cpus(x: Array, weight: Array, bias: Any, stride: int, padding: Padding) -> Array:
    if jax.sharding.get_abstract_mesh().manual_axes:  # there, a gradient may need a sum over them
        return with_channels_last(x, weight, bias, stride, padding)
    x, kernel = x.transpose(1, 2, 0), weight.transpose(2, 3, 1, 0)
    y = with_vmap_dimensions(_over_images(stride, padding), x, kernel)
    return add_bias(y, bias).transpose(2, 0, 1)


def _channels_last(x: Array, kernel: Array, stride: int, padding: Any, **dilations: Any) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layout, **dilations
    )


@functools.cache
def _over_images(stride: int, padding: Padding) -> Function:
    def forward(x: Array, kernel: Array) -> tuple[Array, None]:
        return _channels_last(x, kernel, stride, padding), None

    def backward(x: Array, kernel: Array, _: None, d_y: Array) -> tuple[Array, Array]:
        return _gradients(x, kernel, d_y, stride, padding)

    def convolution(x: Array, kernel: Array) -> Array:
        y = with_gradient(forward, backward, (x.reshape(-1, *x.shape[-3:]), kernel))
        return y.reshape(*x.shape[:-3], *y.shape[1:])

    return convolution


def _gradients(
    x: Array, kernel: Array, d_y: Array, stride: int, padding: Padding
) -> tuple[Array, Array]:
    gaps, x_padding, kernel_padding = (stride, stride), [], []
    for dim, (before, _) in enumerate(padding):
        size, taps, out = x.shape[1 + dim], kernel.shape[dim], d_y.shape[1 + dim]
        overhang = (out - 1) * stride + taps - size - before  # of the last window
        x_padding.append((taps - 1 - before, taps - 1 - overhang))
        kernel_padding.append((before, overhang))
    d_x = _channels_last(d_y, kernel[::-1, ::-1].swapaxes(2, 3), 1, x_padding, lhs_dilation=gaps)
    if stride > 1 or len(kernel) > 3 or x.shape[-1] < 16:
        d_kernel = _channels_last(
            x.swapaxes(0, 3), d_y.transpose(1, 2, 0, 3), 1, kernel_padding, rhs_dilation=gaps
        )
        return d_x, d_kernel.transpose(1, 2, 0, 3)
    # With few taps and many channels, a matrix product for each tap is twice as fast.
    x, (_, height, width, _) = jnp.pad(x, [(0, 0), *padding, (0, 0)]), d_y.shape
    shifted = (x[:, i : i + height, j : j + width] for i, j in np.ndindex(kernel.shape[:2]))
    products = [
        jnp.einsum("ni,no->io", a.reshape(-1, a.shape[-1]), d_y.reshape(-1, d_y.shape[-1]))
        for a in shifted
    ]
    return d_x, jnp.stack(products).reshape(kernel.shape)
