"""The mixture of experts."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from zoo._errors import UsageError, check_count
from zoo._sharding.annotations import param
from zoo._sharding.constraints import constrain, gathered
from zoo._sharding.split import Split
from zoo.nn._linear import Linear, initial


class MixtureOfExperts(eqx.Module):
    """Gated feed-forward experts, of which a router picks `top_k` for each token."""

    router: Linear
    gate: Float[Array, "experts hidden dim"] = param(Split("expert", "tensor", None))
    up: Float[Array, "experts hidden dim"] = param(Split("expert", "tensor", None))
    down: Float[Array, "experts dim hidden"] = param(Split("expert", None, "tensor"))
    top_k: int = eqx.field(static=True)
    activation: Callable[[Array], Array] = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        hidden: int,
        num_experts: int,
        top_k: int = 2,
        activation: Callable[[Array], Array] = jax.nn.silu,
        *,
        init_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_count("top_k", top_k)
        if top_k > num_experts:
            raise UsageError(f"top_k={top_k} is more than num_experts={num_experts}.")
        router_key, *keys = jax.random.split(key, 4)
        self.router = Linear(dim, num_experts, False, dtype, init_std=init_std, key=router_key)

        def experts(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:
            make = jax.vmap(lambda key: initial(key, shape, False, init_std, dtype)[0])
            return make(jax.random.split(key, num_experts))

        shapes = (hidden, dim), (hidden, dim), (dim, hidden)
        self.gate, self.up, self.down = map(experts, keys, shapes)
        self.top_k, self.activation = top_k, activation

    def __call__(
        self,
        x: Float[Array, "time dim"],
        *,
        mask: Bool[Array, " time"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time dim"]:
        return self.with_loss(x, mask=mask)[0]

    def with_loss(
        self, x: Float[Array, "time dim"], *, mask: Bool[Array, " time"] | None = None
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        """The output, and the balancing loss over this sequence's unmasked tokens.

        The loss is the number of experts times the sum, over experts, of the share of tokens
        that chose each times its mean probability. Even routing gives `top_k`.
        """
        if x.ndim != 2:
            raise UsageError(f"Experts take one sequence of shape (time, dim), but got {x.shape}.")
        valid = jnp.ones(len(x), bool) if mask is None else mask.astype(bool)
        probabilities = jax.nn.softmax(self.router(x).astype(jnp.float32))
        chosen = _top(probabilities, self.top_k)
        shares = jnp.where(chosen, probabilities, 0)
        shares = shares / shares.sum(-1, keepdims=True)
        y = self._mix(x.astype(self.up.dtype), shares)
        count = jnp.maximum(valid.sum(), 1)
        load, mean = (
            jnp.where(valid[:, None], a, 0).sum(0) / count for a in (chosen, probabilities)
        )
        return y, len(load) * (load * mean).sum()

    def _mix(
        self, x: Float[Array, "time dim"], shares: Float[Array, "time experts"]
    ) -> Float[Array, "time dim"]:
        layer = gathered(self)
        gate, up = (jnp.einsum("td,ehd->teh", x, weight) for weight in (layer.gate, layer.up))
        hidden = self.activation(gate) * up * shares[..., None].astype(x.dtype)
        hidden = constrain(hidden, Split("tensor"))
        return constrain(jnp.einsum("teh,edh->td", hidden, layer.down), Split(None))


def _top(scores: Float[Array, "time experts"], count: int) -> Bool[Array, "time experts"]:
    """Marks the highest scores. The compiler would gather a split batch for `lax.top_k`."""
    chosen = jnp.zeros(scores.shape, bool)
    for _ in range(count):
        best = jnp.argmax(jnp.where(chosen, -1, scores), axis=-1)
        chosen |= jax.nn.one_hot(best, scores.shape[-1], dtype=bool)
    return chosen
