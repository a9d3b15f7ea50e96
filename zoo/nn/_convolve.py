"""A convolution whose gradients are written channels-last too.

The CPU compiler has a fast kernel only for that layout, and converts others to it only outside
loops. Inside a scan, the gradients that JAX derives run about twenty times slower.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from zoo._parallel.cpu import on_cpu
from zoo._parallel.leading import with_leading

Padding = tuple[tuple[int, int], ...]


def _conv(x: Array, kernel: Array, stride: int, padding: Any, **dilations: Any) -> Array:
    layout = ("NHWC", "HWIO", "NHWC")
    return jax.lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=layout, **dilations
    )


@functools.partial(jax.custom_vjp, nondiff_argnums=(2, 3))
def _conv_batch(x: Array, kernel: Array, stride: int, padding: Padding) -> Array:
    return _conv(x, kernel, stride, padding)


def _forward(x: Array, kernel: Array, stride: int, padding: Padding) -> Any:
    return _conv(x, kernel, stride, padding), (x, kernel)


def _backward(stride: int, padding: Padding, saved: Any, d_y: Array) -> tuple[Array, Array]:
    (x, kernel), gaps = saved, (stride, stride)
    to_x, to_kernel = [], []
    for (before, _), size, taps, out in zip(
        padding, x.shape[1:], kernel.shape, d_y.shape[1:], strict=False
    ):
        beyond = (out - 1) * stride + taps - size - before  # how far the last window overhangs
        to_x.append((taps - 1 - before, taps - 1 - beyond))
        to_kernel.append((before, beyond))
    d_x = _conv(d_y, kernel[::-1, ::-1].swapaxes(2, 3), 1, to_x, lhs_dilation=gaps)
    if stride > 1 or len(kernel) > 3 or x.shape[-1] < 16:
        d_kernel = _conv(
            x.swapaxes(0, 3), d_y.transpose(1, 2, 0, 3), 1, to_kernel, rhs_dilation=gaps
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


_conv_batch.defvjp(_forward, _backward)


@functools.cache
def _over_images(stride: int, padding: Padding) -> Any:
    def convolution(x: Array, kernel: Array) -> Array:
        y = _conv_batch(x.reshape(-1, *x.shape[-3:]), kernel, stride, padding)
        return y.reshape(*x.shape[:-3], *y.shape[1:])

    return convolution


def convolve(
    x: Float[Array, "height width in"],
    weight: Float[Array, "out in k k"],
    stride: int,
    padding: int | str,
) -> Float[Array, "new_height new_width out"]:
    pads: Any = ((padding, padding),) * 2
    if isinstance(padding, str):
        pads = tuple(jax.lax.padtype_to_pads(x.shape[:2], weight.shape[2:], (stride,) * 2, padding))
    x, kernel = jnp.asarray(x, weight.dtype), weight.transpose(2, 3, 1, 0)
    if on_cpu():
        return with_leading(_over_images(stride, pads), x, kernel)
    return _conv(x[None], kernel, stride, pads)[0]
