"""Feed-forward layers: column then row, with one all-reduce."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._base import check_function
from zoo._kernels import saving_only_products
from zoo._sharding import COLUMN, ROW
from zoo.nn._linear import Linear
from zoo.nn._parts import call_part, is_tokenwise


class FeedForward(eqx.Module):
    """`down(activation(up(x)))`; if `gated`, `down(activation(gate(x)) * up(x))`.

    Args:
        dim: the size of the input's and the output's last dimension.
        hidden: the size between them, which `tensor` splits.
        activation: an elementwise function.
        gated: whether there is a `gate`.
        dropout: the share of the hidden features that is dropped in training.
        use_bias: whether the layers have biases.
        split_bias: splits the biases of `up` and `gate` too. Otherwise they are replicated.
        init_std: as in `Linear`.
        output_std: for `down`, if not `init_std`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Callable[[Array], Array] = eqx.field(static=True)
    dropout: eqx.nn.Dropout | None = None

    def __init__(
        self,
        dim: int,
        hidden: int,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        *,
        gated: bool = False,
        dropout: float = 0.0,
        use_bias: bool = True,
        split_bias: bool = False,
        init_std: float | None = None,
        output_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_function("activation", activation)
        gate_key, up_key, down_key = jax.random.split(key, 3)
        column: dict[str, Any] = {"split": COLUMN, "split_bias": split_bias, "init_std": init_std}
        self.gate = Linear(dim, hidden, use_bias, dtype, **column, key=gate_key) if gated else None
        self.up = Linear(dim, hidden, use_bias, dtype, **column, key=up_key)
        down_std = init_std if output_std is None else output_std
        self.down = Linear(hidden, dim, use_bias, dtype, split=ROW, init_std=down_std, key=down_key)
        self.activation = activation
        self.dropout = eqx.nn.Dropout(dropout) if dropout else None

    @property
    def tokenwise(self) -> bool:
        return all(map(is_tokenwise, (self.gate, self.up, self.down)))

    def __call__(
        self, x: Float[Array, "*any dim"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*any dim"]:
        def feed_forward(x: Array) -> Array:
            up = call_part(self.up, x)
            if self.gate is None:
                hidden = self.activation(up)
            else:
                hidden = self.activation(call_part(self.gate, x)) * up
            if self.dropout is not None:
                hidden = self.dropout(hidden, key=key)
            return call_part(self.down, hidden)

        return saving_only_products(feed_forward)(x) if self.tokenwise else feed_forward(x)
