"""Gated feed-forward experts, each working on the tokens that chose it."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int

from zoo._kernels.broadcast import add_bias, widened
from zoo._kernels.experts.grouped import grouped_product, is_ragged, plan_for
from zoo._kernels.quantized.weight import as_dense, is_quantized
from zoo._kernels.recompute import saving_only_inputs
from zoo._kernels.selector import current_form


@dataclasses.dataclass(frozen=True)
class Gating:
    """How an expert's gate acts on its other features."""

    activation: Callable[[Array], Array]
    clamp: float | None = None

    def __call__(self, gate: Array, up: Array) -> Array:
        if self.clamp is not None:
            gate, up = jnp.minimum(gate, self.clamp), jnp.clip(up, -self.clamp, self.clamp) + 1
        return self.activation(gate) * up


class Experts(NamedTuple):
    gate: Float[Array, "experts hidden dim"]
    up: Float[Array, "experts hidden dim"]
    down: Float[Array, "experts dim hidden"]
    gate_bias: Float[Array, "experts hidden"] | None = None
    up_bias: Float[Array, "experts hidden"] | None = None


class Routed(NamedTuple):
    """Tokens, the experts that each goes to, and their shares. Any other number means no expert."""

    x: Float[Array, "*tokens dim"]
    chosen: Int[Array, "*tokens top_k"]
    shares: Float[Array, "*tokens top_k"]


def kernel_name() -> str:
    if current_form() == "reference":
        return "every expert on every token"
    return "grouped products by ragged_dot" if is_ragged() else "grouped products in tiles"


def mix_densely(tokens: Routed, experts: Experts, gating: Gating) -> Float[Array, "tokens dim"]:
    """The reference: every expert works on every token, mostly for a share of 0."""
    picks = jax.nn.one_hot(tokens.chosen, len(experts.up))
    shares = (picks * tokens.shares[..., None]).sum(1)

    # One at a time, as the grouped form does: `infer_splits` then splits within an expert.
    def output_of(expert_and_share: tuple[Experts, Array]) -> Array:
        expert, share = expert_and_share
        expert = Experts(*map(as_dense, expert))
        gate = add_bias(tokens.x @ expert.gate.T, expert.gate_bias)
        up = add_bias(tokens.x @ expert.up.T, expert.up_bias)
        hidden = gating(gate, up) * share[:, None]
        return widened(hidden.astype(tokens.x.dtype) @ expert.down.T)

    return jax.lax.map(output_of, (experts, shares.T)).sum(0).astype(tokens.x.dtype)


def mix_in_groups(
    tokens: Routed, experts: Experts, gating: Gating, expected: int
) -> Float[Array, "tokens dim"]:
    """Sorts the tokens by expert. About `expected` of their choices are among these experts."""
    (length, top_k), count = tokens.chosen.shape, len(experts.up)
    chosen = jnp.where((tokens.chosen >= 0) & (tokens.chosen < count), tokens.chosen, count).ravel()
    order = jnp.argsort(chosen)[: length * min(top_k, count)]
    sizes = jnp.bincount(chosen, length=count + 1)[:count].astype(jnp.int32)
    plan, token = plan_for(expected, count, largest=length), order // top_k
    expert_of_row = jnp.minimum(chosen[order], count - 1)

    def product(rows: Array, weights: Any) -> Array:
        if not is_quantized(weights):
            return grouped_product(rows, weights, sizes, plan)
        own_sizes = sizes
        if len(rows) < count:  # as in decoding: only the chosen experts become floats
            weights, own_sizes = (
                weights.rows(expert_of_row),
                (chosen[order] < count).astype(sizes.dtype),
            )

        def with_floats(rows: Array, weights: Any) -> Array:
            return grouped_product(rows, weights.dense(), own_sizes, plan)

        return jax.checkpoint(with_floats, prevent_cse=False)(rows, weights)

    @saving_only_inputs
    def gated(gate: Array, up: Array, shares: Array) -> Array:
        return (gating(gate, up) * shares[:, None]).astype(up.dtype)

    def into_hidden(weights: Array, biases: Array | None) -> Array:
        y = product(rows, weights)
        if biases is None:
            return y
        return (y + widened(biases)[expert_of_row]).astype(y.dtype)

    rows = tokens.x[token]
    gate = into_hidden(experts.gate, experts.gate_bias)
    up = into_hidden(experts.up, experts.up_bias)
    hidden = gated(gate, up, tokens.shares.ravel()[order])
    results = widened(product(hidden, experts.down))
    return jnp.zeros_like(tokens.x, results.dtype).at[token].add(results).astype(tokens.x.dtype)
