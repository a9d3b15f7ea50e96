"""Layers with an adapter beside their frozen weight."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._sharding import Split, constrain, gathered, param, split_of
from zoo.nn import OutputHead, call_part, is_tokenwise


def _inherited(base: eqx.Module, dim: int) -> Split:
    split = split_of(base, "weight")
    axes = [axis if i == dim else None for i, axis in enumerate(split.axes[-2:] or (None, None))]
    return Split(*axes, unit=split.unit if any(axes) else 1)


class Adapted(eqx.Module):
    """`base(x) + scale * b @ a @ x`. `b` splits as the base's outputs do, and `a` as its inputs."""

    base: Any
    a: Float[Array, "rank in"] = param(lambda self: _inherited(self.base, 1))
    b: Float[Array, "out rank"] = param(lambda self: _inherited(self.base, 0))
    scale: float = eqx.field(static=True)

    @property
    def in_features(self) -> Any:
        return self.base.in_features

    @property
    def out_features(self) -> Any:
        return self.base.out_features

    @property
    def tokenwise(self) -> bool:
        return is_tokenwise(self.base)

    def __call__(self, x: Array, *, key: PRNGKeyArray | None = None) -> Array:
        layer, y = gathered(self), call_part(self.base, x)
        if self.in_features == "scalar":
            x = x[..., None]
        low = constrain(jnp.einsum("...i,ri->...r", x.astype(layer.a.dtype), layer.a), Split(None))
        update = self.scale * jnp.einsum("...r,or->...o", low, layer.b).reshape(y.shape)
        return (y + update).astype(y.dtype)

    def merged_weight(self) -> Float[Array, "out in"]:
        update = jnp.matmul(self.b, self.a, precision="highest")
        return self.base.weight + self.scale * update


class AdaptedTokens(eqx.Module):
    """An `Embedding` or an `OutputHead`, with `change` added to the rows of some tokens."""

    base: Any
    change: Float[Array, "tokens dim"] = param(ndim=2)
    tokens: tuple[int, ...] = eqx.field(static=True)

    @property
    def vocab_size(self) -> int:
        return self.base.vocab_size

    @property
    def tokenwise(self) -> bool:
        return is_tokenwise(self.base)

    def __call__(self, x: Array, *, key: PRNGKeyArray | None = None) -> Array:
        y = call_part(self.base, x)
        if isinstance(self.base, OutputHead):
            return self._with_changed_logits(y, x)
        is_token = jnp.asarray(x)[..., None] == jnp.array(self.tokens, ndmin=jnp.ndim(x) + 1)
        return (y + is_token.astype(self.change.dtype) @ gathered(self).change).astype(y.dtype)

    def logits(self, x: Float[Array, "*any dim"]) -> Float[Array, "*any vocab_size"]:
        return self._with_changed_logits(self.base.logits(x), x)

    def _with_changed_logits(self, logits: Array, x: Array) -> Array:
        change = gathered(self).change
        few = jnp.einsum("...d,kd->...k", x, change, preferred_element_type=logits.dtype)
        # A product keeps the logits split by vocabulary, which a scatter would not.
        return logits + few @ jax.nn.one_hot(jnp.array(self.tokens), self.vocab_size)

    def merged_weight(self) -> Float[Array, "padded dim"]:
        weight = jnp.asarray(self.base.weight, jnp.result_type(self.base.weight, self.change))
        return weight.at[jnp.array(self.tokens)].add(self.change)


ADAPTERS = (Adapted, AdaptedTokens)
