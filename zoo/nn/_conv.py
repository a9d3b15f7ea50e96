"""The convolution."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._errors import UsageError, check_count
from zoo._kernels.convolution import convolve
from zoo._sharding.annotations import param, split_of
from zoo._sharding.constraints import constrain, gathered
from zoo._sharding.split import REPLICATED, Split, check_split, rank_error
from zoo.nn._weights import bias_split, init_weight_and_bias, output_split


class Conv2d(eqx.Module):
    """A convolution over one `(channels, height, width)` image.

    Args:
        in_channels: of the input.
        out_channels: of the output.
        kernel_size: the side of the square window.
        stride: how far the window moves, in pixels.
        padding: a number of pixels on each side, "SAME" or "VALID".
        use_bias: whether to add a bias to each channel.
        dtype: of the weights; by default float32.
        split: `zoo.COLUMN` splits the output channels, and `zoo.ROW` the input channels.
        split_bias: splits a column layer's bias as its outputs are. Otherwise it is replicated.
        init_std: if given, the weight is drawn from a normal distribution and the bias is zero.
        key: for the initial values.
    """

    weight: Float[Array, "out in height width"] = param(lambda self: self.split, ndim=4)
    bias: Float[Array, " out"] | None = param(bias_split, ndim=1)
    stride: int = eqx.field(static=True)
    padding: int | str = eqx.field(static=True)
    split: Split = eqx.field(static=True)
    split_bias: bool = eqx.field(static=True)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: int,
        stride: int = 1,
        padding: int | str = 0,
        use_bias: bool = True,
        dtype: Any = None,
        *,
        split: Split = REPLICATED,
        split_bias: bool = False,
        init_std: float | None = None,
        key: PRNGKeyArray,
    ):
        check_count("in_channels", in_channels)
        check_count("out_channels", out_channels)
        check_count("kernel_size", kernel_size)
        check_count("stride", stride)
        shape = (out_channels, in_channels, kernel_size, kernel_size)
        if len(check_split(split, "split").axes) == 2:
            split = Split(*split.axes, None, None, unit=split.unit)
        if len(split.axes) not in (0, 4):
            raise rank_error("The weight of a Conv2d", shape, split)
        self.weight, self.bias = init_weight_and_bias(key, shape, use_bias, init_std, dtype)
        self.stride, self.padding = stride, padding
        self.split, self.split_bias = split, split_bias

    def __call__(
        self, x: Float[Array, "in height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "out new_height new_width"]:
        if x.ndim != 3 or len(x) != self.weight.shape[1]:
            raise UsageError(
                f"This Conv2d takes one image of shape ({self.weight.shape[1]}, height, width), "
                f"but got {x.shape}. Put the channels first, and map batches with zoo.batched."
            )
        layer, split = gathered(self), split_of(self, "weight")
        y = convolve(x, layer.weight, layer.bias, self.stride, self.padding)
        if any(split.axes):
            channels = output_split(split)
            y = constrain(y, Split(*channels.axes, None, None, unit=channels.unit))
        return y
