"""What the attention layers share: projections in whole heads, and the choice of kernel."""

import functools
import math
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._base import UsageError
from zoo._kernels import (
    Implementation,
    Visibility,
    attend,
    attend_densely,
    fuses_over_context,
    is_fused,
)
from zoo._parallel import attend_in_ring
from zoo._sharding import REPLICATED, Split, ambient_sizes, constrain
from zoo.nn._kv_cache import BY_HEADS
from zoo.nn._linear import Linear


def head_size_for(dim: int, heads: int, given: int | None) -> int:
    if given is None and dim % heads:
        raise UsageError(f"{heads} heads do not divide the width {dim}. Give a head_size.")
    return given or dim // heads


def into_heads(dim: int, heads: int, size: int, use_bias: bool, **options: Any) -> Linear:
    split = Split("tensor", None, unit=size) if heads > 1 else REPLICATED
    return Linear(dim, heads * size, use_bias, split=split, **options)


def out_of_heads(dim: int, heads: int, size: int, use_bias: bool, **options: Any) -> Linear:
    split = Split(None, "tensor", unit=size) if heads > 1 else REPLICATED
    return Linear(heads * size, dim, use_bias, split=split, **options)


def as_heads(x: Float[Array, "time features"], size: int) -> Float[Array, "time heads size"]:
    return constrain(x.reshape(len(x), -1, size), BY_HEADS)


def merged_heads(x: Float[Array, "time heads size"]) -> Float[Array, "time features"]:
    return constrain(x, BY_HEADS).reshape(len(x), -1)


class AbstractAttention(eqx.Module):
    """A layer whose queries attend to keys."""

    num_heads: int = eqx.field(static=True)
    num_kv_heads: int = eqx.field(static=True)
    head_size: int = eqx.field(static=True)
    scale: float | None = eqx.field(static=True)
    soft_cap: float | None = eqx.field(static=True)
    implementation: Implementation = eqx.field(static=True)
    dropout: eqx.AbstractVar[eqx.nn.Dropout | None]

    @property
    def _per_token_parts(self) -> list[Any]:
        """Its projections and norms."""
        parts = (part for name, part in vars(self).items() if name != "dropout")
        return [part for part in parts if isinstance(part, eqx.Module)]

    def _attend(
        self,
        q: Float[Array, "time heads size"],
        k: Float[Array, "keys kv_heads size"],
        v: Float[Array, "keys kv_heads size"],
        visibility: Visibility,
        *,
        own_keys: bool,
        bias: Float[Array, "heads time keys"] | None = None,
        sinks: Float[Array, " heads"] | None = None,
        key: PRNGKeyArray | None,
    ) -> Float[Array, "time heads size"]:
        """`own_keys` is whether the keys are those of the queries' tokens, and of no others."""
        k, v = self._repeat_heads(k), self._repeat_heads(v)
        if self.scale is not None:  # in place of the kernels' own
            q = q * (self.scale * math.sqrt(q.shape[-1]))
        dropout = None
        if self.dropout is not None and not self.dropout.inference:
            dropout = functools.partial(self.dropout, key=key)
        if dropout is not None or bias is not None:
            if is_fused(self.implementation):
                raise UsageError(
                    f'implementation="{self.implementation}" cannot drop attention probabilities '
                    "or add a bias to the scores. Set attention_dropout to 0, or leave it out."
                )
            return attend_densely(q, k, v, visibility, self.soft_cap, bias, dropout, sinks)
        asked, devices = self.implementation, ambient_sizes().get("context", 1)
        if (
            own_keys
            and devices > 1
            and (
                sinks is not None or not fuses_over_context(q, k, visibility, asked, self.soft_cap)
            )
        ):
            return attend_in_ring(q, k, v, visibility, devices, self.soft_cap, sinks)
        return attend(q, k, v, visibility, asked, self.soft_cap, sinks)

    def _repeat_heads(self, x: Float[Array, "keys kv_heads size"]) -> Float[Array, "keys _ size"]:
        """Repeats key heads until each device has those of its own query heads."""
        devices = ambient_sizes().get("tensor", 1)
        copies = devices // math.gcd(devices, self.num_kv_heads)
        if copies == 1 or self.num_heads % devices:
            return x
        return constrain(jnp.repeat(x, copies, axis=1), BY_HEADS)
