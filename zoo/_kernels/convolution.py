"""The convolution, and pooling.

The tuned forms work with the channels last. The CPU compiler has a fast kernel only for that
layout, and converts others to it only outside loops. Inside a scan, the gradients that JAX derives
run about twenty times slower, so for CPUs they are written channels-last too.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from zoo._kernels.broadcast import add_bias, widened
from zoo._kernels.gradient import with_gradient
from zoo._kernels.leading import Function, with_vmap_dimensions
from zoo._kernels.recompute import saving_only_inputs
from zoo._kernels.selector import select

Padding = tuple[tuple[int, int], ...]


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
        form = select(plain=_reference, cpu=_for_cpu, accelerator=_for_accelerator)
        return form(x, weight, bias, stride, pads)
    grouped = functools.partial(_reference, groups=groups)
    is_depthwise = groups == len(x) == len(weight)
    form = select(plain=grouped, cpu=_by_taps if is_depthwise else grouped, accelerator=grouped)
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


def _by_taps(x: Array, weight: Array, bias: Any, stride: int, padding: Padding) -> Array:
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


def _for_accelerator(x: Array, weight: Array, bias: Any, stride: int, padding: Padding) -> Array:
    y = _channels_last(x.transpose(1, 2, 0)[None], weight.transpose(2, 3, 1, 0), stride, padding)
    return add_bias(y[0], bias).transpose(2, 0, 1)


def _for_cpu(x: Array, weight: Array, bias: Any, stride: int, padding: Padding) -> Array:
    if jax.sharding.get_abstract_mesh().manual_axes:  # there, a gradient may need a sum over them
        return _for_accelerator(x, weight, bias, stride, padding)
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
