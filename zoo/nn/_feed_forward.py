"""Feed-forward layers: column then row, with one all-reduce."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._errors import check_function
from zoo._parallel.saving import saving_inputs_of
from zoo._sharding.split import COLUMN, ROW
from zoo.nn._linear import Linear


class FeedForward(eqx.Module):
    """`down(activation(up(x)))`; if `gated`, `down(activation(gate(x)) * up(x))`."""

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Callable[[Array], Array] = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        hidden: int,
        activation: Callable[[Array], Array] = jax.nn.gelu,
        *,
        gated: bool = False,
        use_bias: bool = True,
        init_std: float | None = None,
        output_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        keys = jax.random.split(key, 3)
        options: dict[str, Any] = {"dtype": dtype, "split_bias": True, "init_std": init_std}
        self.gate = (
            Linear(dim, hidden, use_bias, split=COLUMN, key=keys[0], **options) if gated else None
        )
        self.up = Linear(dim, hidden, use_bias, split=COLUMN, key=keys[1], **options)
        options["init_std"] = init_std if output_std is None else output_std
        self.down = Linear(hidden, dim, use_bias, split=ROW, key=keys[2], **options)
        check_function("activation", activation)
        self.activation = activation

    def __call__(
        self, x: Float[Array, "*any dim"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*any dim"]:
        @saving_inputs_of(self.up, self.gate)
        def widen(x: Array) -> tuple[Array, Array | None]:
            return self.up(x), None if self.gate is None else self.gate(x)

        @saving_inputs_of(self.down)
        def narrow(up: Array, gate: Array | None) -> Array:
            return self.down(self.activation(up) if gate is None else self.activation(gate) * up)

        return narrow(*widen(x))
