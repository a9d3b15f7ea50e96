"""Convolutions."""

import functools
from typing import TYPE_CHECKING, Any, ClassVar

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._base import UsageError, check_count
from zoo._kernels import convolve, convolve_in_time
from zoo._sharding import (
    REPLICATED,
    Split,
    check_split,
    constrain,
    gathered,
    left_to_the_compiler,
    param,
    rank_error,
    split_of,
)
from zoo.nn._weights import bias_split, init_weight_and_bias, output_split


class AbstractConv(eqx.Module):
    """A convolution over one example, channels first.

    Args:
        in_channels: of the input.
        out_channels: of the output.
        kernel_size: the window's size along each dimension.
        stride: how far the window moves, along each.
        padding: a number of zeros on each side, "SAME" or "VALID".
        use_bias: whether to add a bias to each channel.
        dtype: of the weights; by default float32.
        groups: the channels form this many groups, which do not mix.
        split: `zoo.COLUMN` splits the output channels, and `zoo.ROW` the input channels.
        split_bias: splits a column layer's bias as its outputs are. Otherwise it is replicated.
        init_std: if given, the weight is drawn from a normal distribution and the bias is zero.
        key: for the initial values.
    """

    weight: eqx.AbstractVar[Array]
    bias: eqx.AbstractVar[Array | None]
    stride: int = eqx.field(static=True)
    padding: int | str = eqx.field(static=True)
    split: Split = eqx.field(static=True)
    split_bias: bool = eqx.field(static=True)
    groups: int = eqx.field(static=True)
    _space: ClassVar[tuple[str, ...]]
    _multiplies = True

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
        groups: int = 1,
        split: Split = REPLICATED,
        split_bias: bool = False,
        init_std: float | None = None,
        key: PRNGKeyArray,
    ):
        check_count("in_channels", in_channels)
        check_count("out_channels", out_channels)
        check_count("kernel_size", kernel_size)
        check_count("stride", stride)
        check_count("groups", groups)
        if in_channels % groups or out_channels % groups:
            raise UsageError(
                f"groups={groups} must divide {in_channels} and {out_channels} channels."
            )
        whole = [None] * len(self._space)
        shape = (out_channels, in_channels // groups, *[kernel_size] * len(whole))
        if len(check_split(split, "split").axes) == 2:
            split = Split(*split.axes, *whole, unit=split.unit)
        if len(split.axes) not in (0, len(shape)):
            raise rank_error(f"The weight of a {type(self).__name__}", shape, split)
        self.weight, self.bias = init_weight_and_bias(key, shape, use_bias, init_std, dtype)
        self.stride, self.padding, self.groups = stride, padding, groups
        self.split, self.split_bias = split, split_bias

    def _apply(self, kernel: Any, x: Array) -> Array:
        channels = self.weight.shape[1] * self.groups
        if x.ndim != 1 + len(self._space) or len(x) != channels:
            raise UsageError(
                f"This {type(self).__name__} takes one example of shape ({channels}, "
                f"{', '.join(self._space)}), but got {x.shape}. Put the channels first, and map "
                "batches with zoo.batched."
            )
        layer, split = gathered(self), split_of(self, "weight")
        convolution = functools.partial(
            kernel, stride=self.stride, padding=self.padding, groups=self.groups
        )
        y = left_to_the_compiler(convolution, x, layer.weight, layer.bias, split_as=x)
        if any(split.axes):
            out = output_split(split)
            y = constrain(y, Split(*out.axes, *[None] * len(self._space), unit=out.unit))
        return y


class Conv1d(AbstractConv):
    """A convolution over one `(channels, time)` signal."""

    weight: Float[Array, "out in taps"] = param(lambda self: self.split, ndim=3)
    bias: Float[Array, " out"] | None = param(bias_split, ndim=1)
    _space = ("time",)
    if TYPE_CHECKING:  # which would take the fields for its arguments
        __init__ = AbstractConv.__init__

    def __call__(
        self, x: Float[Array, "in time"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "out new_time"]:
        return self._apply(convolve_in_time, x)


class Conv2d(AbstractConv):
    """A convolution over one `(channels, height, width)` image, with a square window."""

    weight: Float[Array, "out in height width"] = param(lambda self: self.split, ndim=4)
    bias: Float[Array, " out"] | None = param(bias_split, ndim=1)
    _space = ("height", "width")
    if TYPE_CHECKING:  # which would take the fields for its arguments
        __init__ = AbstractConv.__init__

    def __call__(
        self, x: Float[Array, "in height width"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "out new_height new_width"]:
        return self._apply(convolve, x)
