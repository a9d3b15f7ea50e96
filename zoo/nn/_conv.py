"""The convolution."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._errors import UsageError, check_count
from zoo._sharding.annotations import param, split_of
from zoo._sharding.constraints import constrain, gathered
from zoo._sharding.split import REPLICATED, Split, check_split, rank_error
from zoo.nn._convolve import convolve
from zoo.nn._linear import bias_split, initial, output_split


class Conv2d(eqx.Module):
    """A convolution over one `(channels, height, width)` image.

    `split=zoo.COLUMN` splits the output channels and `zoo.ROW` the input channels. `padding` is a
    number of pixels, "SAME" or "VALID". The other options are those of `Linear`.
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
        self.weight, self.bias = initial(key, shape, use_bias, init_std, dtype)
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
        return self._channels_last(x.transpose(1, 2, 0)).transpose(2, 0, 1)

    def _channels_last(self, x: Float[Array, "height width in"]) -> Float[Array, "h w out"]:
        layer, split = gathered(self), split_of(self, "weight")
        y = convolve(x, layer.weight, self.stride, self.padding)
        if any(split.axes):
            y = constrain(y, output_split(split))
        return y if layer.bias is None else y + layer.bias[None, None]
