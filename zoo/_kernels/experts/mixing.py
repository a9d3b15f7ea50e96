"""Gated feed-forward experts, each working on the tokens that chose it."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from zoo._kernels.broadcast import widened
from zoo._kernels.experts.grouped import grouped_product, is_ragged, plan_for
from zoo._kernels.recompute import saving_only_inputs
from zoo._kernels.selector import current_form

Activation = Callable[[Array], Array]


class Experts(NamedTuple):
    gate: Float[Array, "experts hidden dim"]
    up: Float[Array, "experts hidden dim"]
    down: Float[Array, "experts dim hidden"]


class Routed(NamedTuple):
    """Tokens, the experts that each goes to, and their shares. Any other number means no expert."""

    x: Float[Array, "*tokens dim"]
    chosen: Int[Array, "*tokens top_k"]
    shares: Float[Array, "*tokens top_k"]


def kernel_name() -> str:
    if current_form() == "reference":
        return "every expert on every token"
    return "grouped products by ragged_dot" if is_ragged() else "grouped products in tiles"


def mix_densely(
    tokens: Routed, experts: Experts, activation: Activation
) -> Float[Array, "tokens dim"]:
    """The reference: every expert works on every token, mostly for a share of 0."""
    picks = jax.nn.one_hot(tokens.chosen, len(experts.up))
    shares = (picks * tokens.shares[..., None]).sum(1)

    # One at a time, as the grouped form does: `infer_splits` then splits within an expert.
    def output_of(expert_and_share: tuple[Experts, Array]) -> Array:
        expert, share = expert_and_share
        hidden = activation(tokens.x @ expert.gate.T) * (tokens.x @ expert.up.T) * share[:, None]
        return widened(hidden.astype(tokens.x.dtype) @ expert.down.T)

    return jax.lax.map(output_of, (experts, shares.T)).sum(0).astype(tokens.x.dtype)


def mix_in_groups(
    tokens: Routed, experts: Experts, activation: Activation, expected: int
) -> Float[Array, "tokens dim"]:
    """Sorts the tokens by expert. About `expected` of their choices are among these experts."""
    (length, top_k), count = tokens.chosen.shape, len(experts.up)
    chosen = jnp.where((tokens.chosen >= 0) & (tokens.chosen < count), tokens.chosen, count).ravel()
    order = jnp.argsort(chosen)[: length * min(top_k, count)]
    sizes = jnp.bincount(chosen, length=count + 1)[:count].astype(jnp.int32)
    plan, token = plan_for(expected, count, largest=length), order // top_k

    @saving_only_inputs
    def gated(gate: Array, up: Array, shares: Array) -> Array:
        return (activation(gate) * up * shares[:, None]).astype(up.dtype)

    rows = tokens.x[token]
    gate, up = (grouped_product(rows, w, sizes, plan) for w in (experts.gate, experts.up))
    hidden = gated(gate, up, tokens.shares.ravel()[order])
    results = widened(grouped_product(hidden, experts.down, sizes, plan))
    return jnp.zeros_like(tokens.x, results.dtype).at[token].add(results).astype(tokens.x.dtype)
