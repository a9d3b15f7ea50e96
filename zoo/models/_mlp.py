"""The multi-layer perceptron."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._base import UsageError, check_function
from zoo._sharding import COLUMN, REPLICATED, ROW, Split
from zoo.nn import Linear, call_part


class MLP(eqx.Module):
    """A multi-layer perceptron.

    Args:
        sizes: the width of the input, of each hidden layer and of the output. An image with as
            many values as the input's width is flattened.
        activation: an elementwise function, applied after each hidden layer.
        splits: one for each layer. By default layers pair up as column then row, which costs one
            all-reduce a pair, and an unpaired last layer stays whole.
        dropout: the share of each hidden layer's output that is dropped in training.
        use_bias: whether the layers have biases.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    layers: tuple[Linear, ...]
    activation: Callable[[Array], Array]
    dropout: eqx.nn.Dropout

    def __init__(
        self,
        sizes: Sequence[int],
        activation: Callable[[Array], Array] = jax.nn.swish,
        splits: Sequence[Split] | None = None,
        *,
        dropout: float = 0.0,
        use_bias: bool = True,
        split_bias: bool = False,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        depth = len(sizes) - 1
        if depth < 1:
            raise UsageError(f"sizes needs an input and an output size, but is {list(sizes)}.")
        if splits is None:
            splits = [COLUMN, ROW] * (depth // 2) + [REPLICATED] * (depth % 2)
        if isinstance(splits, Split) or len(splits) != depth:
            raise UsageError(
                f"sizes {list(sizes)} makes {depth} layers, but splits is {splits}. "
                "Give a list with one split for each layer."
            )
        self.layers = tuple(
            Linear(sizes[i], sizes[i + 1], use_bias, dtype, split=s, split_bias=split_bias, key=k)
            for i, (s, k) in enumerate(zip(splits, jax.random.split(key, depth), strict=True))
        )
        check_function("activation", activation)
        self.activation = activation
        self.dropout = eqx.nn.Dropout(dropout)

    def features(
        self, x: Float[Array, "..."], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " hidden"]:
        """The input of the last layer, for one example `x`. `key` is for dropout."""
        if x.size == self.layers[0].in_features:
            x = x.reshape(-1)
        for i, layer in enumerate(self.layers[:-1]):
            layer_key = None if key is None else jax.random.fold_in(key, i)
            x = self.dropout(self.activation(call_part(layer, x)), key=layer_key)
        return x

    def __call__(
        self, x: Float[Array, "..."], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, " outputs"]:
        return call_part(self.layers[-1], self.features(x, key=key))
