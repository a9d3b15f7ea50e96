"""The gated delta rule, in the place of attention."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._base import UsageError, check_count, check_function
from zoo._kernels import FORGET, Steps, delta_rule, saving_only_inputs, widened
from zoo._sharding import ambient_sizes, constrain_sequence, constrain_to, param
from zoo.nn._heads import as_heads, into_heads, merged_heads, out_of_heads
from zoo.nn._linear import Linear
from zoo.nn._norm import RMSNorm
from zoo.nn._parts import call_part
from zoo.nn._short_conv import ShortConv, Tail, mask_and_segments

_DECAY_WEIGHTS = ("log_decay_rate", "decay_bias")


class DeltaCache(NamedTuple):
    state: Float[Array, "heads key_size value_size"]
    segment: Int[Array, ""]  # of the last unmasked token
    tails: tuple[Tail, ...]


class GatedDeltaNet(eqx.Module):
    """A recurrent layer whose memory is one matrix for each head, as in Qwen3.5.

    Queries, keys and values pass through short convolutions. Each token then fades the memory,
    moves what it holds for the token's key towards its value, and reads it with its query. The
    result is normalised and gated. Time and memory grow in proportion to the length.

    `tensor` splits the heads. Along `context`, devices trade their part of the sequence for some
    of the heads, if those divide; otherwise each runs the recurrence whole.

    Args:
        dim: the size of the input's and the output's last dimension.
        num_heads: the number of value heads.
        num_key_heads: the number of query and key heads; by default `num_heads`.
        key_size: of each of those; by default `dim // num_heads`.
        value_size: of each value head; by default `key_size`.
        kernel_size: of the convolutions.
        activation: follows them.
        eps: of the output's norm.
        init_std: as in `Linear`.
        dtype: of the weights; by default float32. The memory is never narrower than that.
        key: for the initial values.
    """

    query: Linear
    key: Linear
    value: Linear
    gate: Linear
    rate: Linear
    decay: Linear
    query_conv: ShortConv
    key_conv: ShortConv
    value_conv: ShortConv
    log_decay_rate: Float[Array, " heads"] = param(ndim=1)
    decay_bias: Float[Array, " heads"] = param(ndim=1)
    norm: RMSNorm
    output: Linear
    key_size: int = eqx.field(static=True)
    value_size: int = eqx.field(static=True)
    activation: Callable[[Array], Array] = eqx.field(static=True)
    _too_narrow = dict.fromkeys(("bfloat16", "float16"), _DECAY_WEIGHTS)

    def __init__(
        self,
        dim: int,
        num_heads: int,
        num_key_heads: int | None = None,
        key_size: int | None = None,
        value_size: int | None = None,
        *,
        kernel_size: int = 4,
        activation: Callable[[Array], Array] = jax.nn.silu,
        eps: float = 1e-6,
        init_std: float | None = None,
        dtype: Any = None,
        key: PRNGKeyArray,
    ):
        check_count("num_heads", num_heads)
        check_function("activation", activation)
        key_heads = num_key_heads or num_heads
        if num_heads % key_heads:
            raise UsageError(f"num_key_heads={key_heads} must divide num_heads={num_heads}.")
        if key_size is None and dim % num_heads:
            raise UsageError(f"{num_heads} heads do not divide the width {dim}. Give a key_size.")
        self.key_size = key_size or dim // num_heads
        self.value_size, self.activation = value_size or self.key_size, activation
        keys = iter(jax.random.split(key, 12))
        options: dict[str, Any] = {"init_std": init_std, "dtype": dtype}

        def linear(heads: int, size: int) -> Linear:
            return into_heads(dim, heads, size, False, **options, key=next(keys))

        def conv(heads: int, size: int) -> ShortConv:
            return ShortConv(heads * size, kernel_size, unit=size, **options, key=next(keys))

        of_keys, of_values = (key_heads, self.key_size), (num_heads, self.value_size)
        self.query, self.query_conv = linear(*of_keys), conv(*of_keys)
        self.key, self.key_conv = linear(*of_keys), conv(*of_keys)
        self.value, self.value_conv = linear(*of_values), conv(*of_values)
        self.gate, self.rate, self.decay = (
            linear(*of_values),
            linear(num_heads, 1),
            linear(num_heads, 1),
        )
        self.norm = RMSNorm(self.value_size, eps, dtype)
        self.output = out_of_heads(dim, *of_values, False, **options, key=next(keys))
        # As in Mamba 2, so that heads start with memories from one token to a thousand.
        self.log_decay_rate = jnp.log(
            jax.random.uniform(next(keys), (num_heads,), minval=1, maxval=16)
        )
        steps = 10 ** jax.random.uniform(next(keys), (num_heads,), minval=-3, maxval=-1)
        self.decay_bias = jnp.log(jnp.expm1(steps))

    def init_cache(self, capacity: int) -> DeltaCache:
        """An empty cache, whose size does not depend on `capacity`."""
        shape = len(self.decay_bias), self.key_size, self.value_size
        state = _by_heads(jnp.zeros(shape, widened(self.decay_bias).dtype), 0, ("tensor",))
        tails = tuple(conv.init_cache(capacity) for conv in self._cached_parts)
        return DeltaCache(state, jnp.int32(0), tails)

    def __call__(
        self,
        x: Float[Array, "time dim"],
        *,
        mask: Bool[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        cache: DeltaCache | None = None,
    ) -> Any:
        """The output for one sequence; with a `cache`, that and the new cache.

        Args:
            x: the tokens; with a `cache`, those that follow the cached ones.
            mask: False at padding, which leaves the memory as it is.
            segment_ids: the memory is emptied wherever these change.
            cache: from `init_cache`.
        """
        mask, segments = mask_and_segments(self, x, mask, segment_ids)
        before, x = self.init_cache(0) if cache is None else cache, constrain_sequence(x)
        convolved = [
            call_part(conv, call_part(linear, x), mask=mask, segment_ids=segments, cache=tail)
            for linear, conv, tail in zip(
                (self.query, self.key, self.value), self._cached_parts, before.tails, strict=True
            )
        ]
        (q, k, v), tails = zip(*convolved, strict=True)
        begins, last_segment = _beginnings(before.segment, mask, segments)
        rates, log_decays = self._rates_and_log_decays(x)
        log_decays = jnp.where(begins[:, None], FORGET, jnp.where(mask[:, None], log_decays, 0))
        steps = Steps(
            *saving_only_inputs(self._heads)(q, k, v),
            jnp.where(mask[:, None], rates, 0),
            log_decays,
        )

        axes = ("tensor", "context") if len(x) > 1 else ("tensor",)
        steps = jax.tree.map(lambda a: _by_heads(a.astype(before.state.dtype), 1, axes), steps)
        y, state = delta_rule(steps, _by_heads(before.state, 0, axes))

        gate = as_heads(call_part(self.gate, x), self.value_size)
        y = constrain_sequence(_by_heads(y, 1, axes).astype(gate.dtype))
        y = call_part(self.output, merged_heads(call_part(self.norm, y) * jax.nn.silu(gate)))
        if cache is None:
            return y
        return y, DeltaCache(_by_heads(state, 0, ("tensor",)), last_segment, tails)

    def _rates_and_log_decays(self, x: Array) -> tuple[Array, Array]:
        steps = jax.nn.softplus(widened(call_part(self.decay, x)) + self.decay_bias[None])
        rates = jax.nn.sigmoid(widened(call_part(self.rate, x)))
        return rates, -jnp.exp(widened(self.log_decay_rate))[None] * steps

    def _heads(self, q: Array, k: Array, v: Array) -> tuple[Array, Array, Array]:
        """Queries and keys have length 1, and are repeated for each of their value heads."""
        v = as_heads(self.activation(widened(v)), self.value_size)

        def unit(a: Array) -> Array:
            a = as_heads(self.activation(widened(a)), self.key_size)
            a *= jax.lax.rsqrt((a * a).sum(-1, keepdims=True) + 1e-6)
            return jnp.repeat(a, v.shape[1] // a.shape[1], axis=1)

        return unit(q) * self.key_size**-0.5, unit(k), v

    @property
    def _cached_parts(self) -> list[Any]:
        return [self.query_conv, self.key_conv, self.value_conv]

    @property
    def _per_token_parts(self) -> list[Any]:
        inputs = self.query, self.key, self.value, self.gate, self.rate, self.decay
        return [*inputs, self.norm, self.output]


def _beginnings(
    earlier: Int[Array, ""], mask: Bool[Array, " time"], segments: Int[Array, " time"]
) -> tuple[Bool[Array, " time"], Int[Array, ""]]:
    """Which unmasked tokens are in another segment than the one before; and the last one's."""
    ids = jnp.concatenate([earlier[None], segments])
    places = jnp.where(jnp.pad(mask, (1, 0)), jnp.arange(len(ids)), 0)
    latest = ids[jax.lax.cummax(places)]
    return latest[1:] != latest[:-1], latest[-1]


def _by_heads(x: Array, at: int, axes: tuple[str, ...]) -> Array:
    """With its dimension `at` split over those of the axes that divide it, and whole otherwise."""
    sizes, left, chosen = ambient_sizes(), x.shape[at], []
    if sizes.keys().isdisjoint(("tensor", "context")):
        return x
    for axis in axes:
        if axis in sizes and left % sizes[axis] == 0:
            chosen.append(axis)
            left //= sizes[axis]
    return constrain_to(x, [tuple(chosen) if dim == at else () for dim in range(x.ndim)])
