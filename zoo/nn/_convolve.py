"""A convolution whose gradients are written channels-last too.

The CPU compiler has a fast kernel only for that layout, and converts others to it only outside
loops. Inside a scan, the gradients that JAX derives run about twenty times slower.
"""

import functools
from typing import Any

import jax
from jaxtyping import Array, Float

from zoo._parallel.batched import is_mapped
from zoo._parallel.whole_batch import over_batch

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
    d_kernel = _conv(x.swapaxes(0, 3), d_y.transpose(1, 2, 0, 3), 1, to_kernel, rhs_dilation=gaps)
    return d_x, d_kernel.transpose(1, 2, 0, 3)


_conv_batch.defvjp(_forward, _backward)


def convolve(
    x: Float[Array, "in height width"],
    weight: Float[Array, "out in k k"],
    stride: int,
    padding: int | str,
) -> Float[Array, "out new_height new_width"]:
    pads: Any = ((padding, padding),) * 2
    if isinstance(padding, str):
        pads = tuple(jax.lax.padtype_to_pads(x.shape[1:], weight.shape[2:], (stride,) * 2, padding))
    x, kernel = x.transpose(1, 2, 0), weight.transpose(2, 3, 1, 0)
    if is_mapped():  # mapped as it stands, the rule would make a kernel gradient for each example
        return over_batch(lambda x: _conv_batch(x, kernel, stride, pads), x).transpose(2, 0, 1)
    return _conv(x[None], kernel, stride, pads)[0].transpose(2, 0, 1)
