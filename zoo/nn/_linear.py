"""The dense layer."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._base import UsageError, check_count, mark_of, marked
from zoo._kernels import add_bias, project
from zoo._sharding import (
    REPLICATED,
    Split,
    check_split,
    constrain,
    gathered,
    param,
    parts_of,
    rank_error,
    split_of,
)
from zoo.nn._weights import bias_split, init_weight_and_bias, output_split


class Linear(eqx.Module):
    """`weight @ x + bias`, over the last dimension of `x`, in the precision of the weight.

    Args:
        in_features: the size of the input's last dimension.
        out_features: the size of the output's.
        use_bias: whether to add a bias.
        dtype: of the weights; by default float32.
        split: with `zoo.COLUMN` each device computes some of the outputs. With `zoo.ROW` each
            reads some of the inputs, and one all-reduce sums the results.
        split_bias: splits a column layer's bias as its outputs are, which saves two small
            all-gathers in each Adam step. Otherwise the bias is replicated.
        init_std: if given, the weight is drawn from a normal distribution and the bias is zero.
            Otherwise both are uniform, as in Equinox.
        key: for the initial values.

    Example:
        `zoo.nn.Linear(784, 512, split=zoo.COLUMN, key=key)`
    """

    weight: Float[Array, "out_features in_features"] = param(lambda self: self.split, ndim=2)
    bias: Float[Array, " out_features"] | None = param(bias_split, ndim=1)
    in_features: int = eqx.field(static=True)
    out_features: int = eqx.field(static=True)
    split: Split = eqx.field(static=True)
    split_bias: bool = eqx.field(static=True)
    tokenwise = True
    _multiplies = True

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
        self.weight, self.bias = init_weight_and_bias(key, shape, use_bias, init_std, dtype)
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
        return add_bias(y, layer.bias)


def mark_as_new(layer: Linear) -> Linear:
    """As added to a trained model, so that it is trained beside any adapters."""
    return marked(layer, new=True)


def is_new(layer: Any) -> bool:
    return mark_of(layer, "new", False)


def new_layers(model: Any) -> dict[str, Linear]:
    return {path: layer for path, layer in parts_of(model, Linear).items() if is_new(layer)}
