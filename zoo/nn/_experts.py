"""The mixture of experts."""

import math
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, PRNGKeyArray

from zoo._errors import UsageError, check_count, check_function
from zoo._inspection import inherits
from zoo._parallel.experts import dispatch_to_experts, experts_are_split
from zoo._sharding.annotations import param, split_of
from zoo._sharding.constraints import constrain, gathered
from zoo._sharding.split import Split
from zoo.nn._linear import Linear
from zoo.nn._parts import call_part, is_tokenwise
from zoo.nn._weights import init_weight_and_bias


class MixtureOfExperts(eqx.Module):
    """Gated feed-forward experts, of which a router picks `top_k` for each token.

    Args:
        dim: the size of the input's and the output's last dimension.
        hidden: the width of each expert, which `tensor` splits.
        num_experts: how many there are. The axis `expert` splits them.
        top_k: how many of them each token goes to.
        activation: an elementwise function.
        capacity_factor: by default no token is dropped, and the work grows with the number of
            experts. If given, an expert takes in training only this many times its even share of
            each row's unmasked tokens, earliest first, and the work grows with `top_k`.
        init_std: as in `Linear`.
        dtype: of the weights; by default float32.
        key: for the initial values.
    """

    router: Linear
    gate: Float[Array, "experts hidden dim"] = param(Split("expert", "tensor", None))
    up: Float[Array, "experts hidden dim"] = param(Split("expert", "tensor", None))
    down: Float[Array, "experts dim hidden"] = param(Split("expert", None, "tensor"))
    inference: bool
    top_k: int = eqx.field(static=True)
    capacity_factor: float | None = eqx.field(static=True)
    activation: Callable[[Array], Array] = eqx.field(static=True)

    def __init__(
        self,
        dim: int,
        hidden: int,
        num_experts: int,
        top_k: int = 2,
        activation: Callable[[Array], Array] = jax.nn.silu,
        *,
        capacity_factor: float | None = None,
        init_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_count("top_k", top_k)
        if top_k > num_experts:
            raise UsageError(f"top_k={top_k} is more than num_experts={num_experts}.")
        if capacity_factor is not None and not capacity_factor > 0:
            raise UsageError(f"capacity_factor must be positive or None, but is {capacity_factor}.")
        router_key, *keys = jax.random.split(key, 4)
        self.router = Linear(dim, num_experts, False, dtype, init_std=init_std, key=router_key)

        def experts(key: PRNGKeyArray, shape: tuple[int, int]) -> Array:
            make = jax.vmap(lambda key: init_weight_and_bias(key, shape, False, init_std, dtype))
            return make(jax.random.split(key, num_experts))[0]

        shapes = (hidden, dim), (hidden, dim), (dim, hidden)
        self.gate, self.up, self.down = map(experts, keys, shapes)
        check_function("activation", activation)
        self.top_k, self.activation = top_k, activation
        self.capacity_factor, self.inference = capacity_factor, False

    @property
    def tokenwise(self) -> bool:
        dropless = self.capacity_factor is None or self.inference
        return (
            dropless and is_tokenwise(self.router) and inherits(self, MixtureOfExperts, "with_loss")
        )

    def __call__(
        self,
        x: Float[Array, "time dim"],
        *,
        mask: Bool[Array, " time"] | None = None,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time dim"]:
        """The output for one sequence `x`. `mask` is False at padding, and `key` is unused."""
        return self.with_loss(x, mask=mask)[0]

    def with_loss(
        self, x: Float[Array, "time dim"], *, mask: Bool[Array, " time"] | None = None
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        """The output, and the balancing loss over this sequence's unmasked tokens.

        The loss is the number of experts times the sum, over experts, of the share of tokens
        that chose each times its mean probability. Even routing gives `top_k`.

        Args:
            x: one sequence.
            mask: False at padding.
        """
        if x.ndim != 2:
            raise UsageError(f"Experts take one sequence of shape (time, dim), but got {x.shape}.")
        valid = jnp.ones(len(x), bool) if mask is None else mask.astype(bool)
        probabilities = jax.nn.softmax(call_part(self.router, x).astype(jnp.float32))
        chosen = _mark_top(probabilities, self.top_k)
        shares = jnp.where(chosen, probabilities, 0)
        shares = shares / shares.sum(-1, keepdims=True)
        x = x.astype(self.up.dtype)  # the shares stay in float32, for their gradients' sake
        if self.capacity_factor is not None and not self.inference:
            # By the number of real tokens, so that padding gives no expert more room.
            share = self.capacity_factor * self.top_k / len(self.up)
            rooms = [min(math.ceil(round(share * n, 9)), n) for n in range(len(x) + 1)]
            wanted = chosen & valid[:, None]
            wanted &= jnp.cumsum(wanted, 0) <= jnp.array(rooms)[valid.sum()]
            y = self._mix_some(x, shares, wanted, rooms[-1])
        else:
            y = self._mix(x, shares)
        count = jnp.maximum(valid.sum(), 1)
        load, mean = (
            jnp.where(valid[:, None], a, 0).sum(0) / count for a in (chosen, probabilities)
        )
        return y, len(load) * (load * mean).sum()

    def _mix(
        self, x: Float[Array, "time dim"], shares: Float[Array, "time experts"]
    ) -> Float[Array, "time dim"]:
        if experts_are_split(len(self.up)):
            slots = jnp.where(shares.T[..., None] > 0, x[None], 0)
            return (
                (dispatch_to_experts(self._experts, slots) * shares.T[..., None])
                .sum(0)
                .astype(x.dtype)
            )
        # With every expert at hand, mixing first leaves one sequence to all-reduce, not one each.
        layer = gathered(self)
        gate, up = (jnp.einsum("td,ehd->teh", x, weight) for weight in (layer.gate, layer.up))
        hidden = self._split_hidden(
            (self.activation(gate) * up * shares[..., None]).astype(x.dtype)
        )
        return constrain(jnp.einsum("teh,edh->td", hidden, layer.down), Split(None))

    def _mix_some(
        self,
        x: Float[Array, "time dim"],
        shares: Float[Array, "time experts"],
        wanted: Bool[Array, "time experts"],
        room: int,
    ) -> Float[Array, "time dim"]:
        # Each expert's slots hold the indices of its tokens; an empty one points past the end.
        slots = jnp.where(wanted, jnp.cumsum(wanted, 0) - 1, room)
        token, expert = jnp.indices(wanted.shape)
        tokens = jnp.full((len(self.up), room), len(x)).at[expert, slots].set(token, mode="drop")
        results = dispatch_to_experts(self._experts, x.at[tokens].get(mode="fill", fill_value=0))
        shares = jnp.take_along_axis(shares.T, tokens, 1, mode="fill", fill_value=0)
        results = (results * shares[..., None]).astype(x.dtype)
        return jnp.zeros_like(x).at[tokens].add(results, mode="drop")

    def _split_hidden(self, hidden: Float[Array, "*any hidden"]) -> Float[Array, "*any hidden"]:
        by_width = ("tensor",) in split_of(self, "up").groups[1:2]
        return constrain(hidden, Split("tensor")) if by_width else hidden

    def _experts(self, x: Float[Array, "experts slots dim"]) -> Float[Array, "experts slots dim"]:
        layer = gathered(self)
        gate, up = (jnp.einsum("esd,ehd->esh", x, weight) for weight in (layer.gate, layer.up))
        hidden = self._split_hidden(self.activation(gate) * up)
        return constrain(jnp.einsum("esh,edh->esd", hidden, layer.down), Split(None))


def _mark_top(scores: Float[Array, "time experts"], count: int) -> Bool[Array, "time experts"]:
    """Marks the highest scores. The compiler would gather a split batch for `lax.top_k`."""
    chosen = jnp.zeros(scores.shape, bool)
    for _ in range(count):
        best = jnp.argmax(jnp.where(chosen, -1, scores), axis=-1)
        chosen |= jax.nn.one_hot(best, scores.shape[-1], dtype=bool)
    return chosen
