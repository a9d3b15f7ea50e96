"""The gated delta rule: a matrix for each head, which every token fades, corrects and reads.

    state = exp(log_decay) * state
    state = state + outer(key, rate * (value - key @ state))
    output = query @ state

Within a chunk of tokens, the corrections solve a triangular system. So a chunk is a few matrix
products, and only the state passes from one to the next.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo._base import power_of_two
from zoo._kernels.marks import kernel_named
from zoo._kernels.padding import pad_to_multiple
from zoo._kernels.recompute import saving_only_inputs
from zoo._kernels.selector import current_form

FORGET = -1e30  # a log_decay that leaves nothing, and of which a chunk's sum is still finite
_CHUNK = 64
_EXACT = jax.lax.Precision.HIGHEST  # which `compute_dtype` leaves unrounded

State = Float[Array, "heads key_size value_size"]
Outputs = Float[Array, "time heads value_size"]


class Steps(NamedTuple):
    """A token with a rate and a log_decay of 0 leaves the state as it is."""

    queries: Float[Array, "time heads key_size"]
    keys: Float[Array, "time heads key_size"]
    values: Float[Array, "time heads value_size"]
    rates: Float[Array, "time heads"]
    log_decays: Float[Array, "time heads"]


def delta_rule(steps: Steps, state: State) -> tuple[Outputs, State]:
    """Each token's output, and the state after the last."""
    if len(steps.keys) == 1:
        state, output = _token(state, jax.tree.map(lambda x: x[0], steps))
        return output[None], state
    if current_form() == "reference":
        with kernel_named("the delta rule, a token at a time"):
            state, outputs = jax.lax.scan(_token, state, steps)
        return outputs, state
    time = len(steps.keys)
    size = min(_CHUNK, power_of_two(time))

    def in_chunks(x: Array) -> Array:
        return pad_to_multiple(x, size).reshape(-1, size, *x.shape[1:]).swapaxes(1, 2)

    with kernel_named("the delta rule, in chunks"):
        chunks = jax.tree.map(in_chunks, steps)
        state, outputs = jax.lax.scan(saving_only_inputs(_chunk), state, chunks)
    return outputs.swapaxes(1, 2).reshape(-1, *steps.values.shape[1:])[:time], state


def _token(state: State, step: Steps) -> tuple[State, Float[Array, "heads value_size"]]:
    query, key, value, rate, log_decay = step
    state = jnp.exp(log_decay)[:, None, None] * state
    correction = rate[:, None] * (value - (key[..., None] * state).sum(1))
    state += key[..., None] * correction[:, None]
    return state, (query[..., None] * state).sum(1)


def _chunk(state: State, chunk: Steps) -> tuple[State, Float[Array, "heads size value_size"]]:
    """The heads come first in `chunk`."""
    queries, keys, values, rates, log_decays = chunk
    index = jnp.arange(keys.shape[1])
    so_far, earlier = (index[:, None] >= index[None])[None], (index[:, None] > index[None])[None]
    # How much of what token j wrote is left at token i. As the difference of two running sums, it
    # would lose digits, and one text's rounding would reach the next.
    between = jnp.where(earlier, log_decays[..., None], 0)
    between = jnp.einsum("ik,hkj->hij", so_far[0].astype(state.dtype), between, precision=_EXACT)
    left = jnp.where(so_far, jnp.exp(between), 0)
    left_of_state = left[..., :1] * jnp.exp(log_decays[:, :1, None])

    overlaps = jnp.where(earlier, rates[..., None] * left * (keys @ keys.mT), 0)
    errors = rates[..., None] * (values - left_of_state * (keys @ state))
    corrections = _inverse_of_one_plus(overlaps) @ errors
    outputs = left_of_state * (queries @ state) + (left * (queries @ keys.mT)) @ corrections
    written = (left[:, -1, :, None] * keys).mT @ corrections
    return left_of_state[:, -1:] * state + written, outputs


@jax.custom_jvp
def _inverse_of_one_plus(lower: Float[Array, "heads size size"]) -> Float[Array, "heads size size"]:
    """For a strictly lower triangle. Each turn doubles the blocks that are inverted.

    The compiler cannot split `triangular_solve`, and a power series overflows on repeated keys.
    """
    index = jnp.arange(lower.shape[-1])
    apart = (index[:, None] ^ index[None])[None]  # in one block of 2^n, it is below 2^n
    inverse, block = (apart == 0) - jnp.where(apart == 1, lower, 0), 2
    while block < len(index):
        corners = jnp.where(apart // block == 1, lower, 0)
        inverse -= _between(inverse, corners)
        block *= 2
    return inverse


@_inverse_of_one_plus.defjvp
def _inverse_and_tangent(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    inverse = _inverse_of_one_plus(*primals)
    return inverse, -_between(inverse, *tangents)


def _between(outer: Array, inner: Array) -> Array:
    return jnp.matmul(jnp.matmul(outer, inner, precision=_EXACT), outer, precision=_EXACT)
