"""Choosing the next token."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

Callback = Callable[[Int[np.ndarray, " batch"]], Any]


class Sampling(NamedTuple):
    """None switches a setting off. Arrays, so that a new value compiles nothing."""

    temperature: Float[ArrayLike, ""] | None
    top_k: int | None
    top_p: Float[ArrayLike, ""] | None
    stops: Int[ArrayLike, " stops"]
    key: PRNGKeyArray
    banned: Bool[ArrayLike, "2 vocab"] | None = None  # as the first token, and as a later one

    def extend(
        self, out: Int[Array, "batch count"], i: int | Array, logits: Float[Array, "batch vocab"]
    ) -> Int[Array, "batch count"]:
        """Chooses token `i`, and writes it from there to the end, where it stays if we stop."""
        if self.banned is not None:
            logits = jnp.where(jnp.asarray(self.banned)[None, jnp.minimum(i, 1)], -jnp.inf, logits)
        new = self._choose(logits, jax.random.fold_in(self.key, i)).astype(out.dtype)
        new = jnp.where(self.finished(out) & (i > 0), out[:, -1], new)
        return jnp.where(jnp.arange(out.shape[1])[None, :] >= i, new[:, None], out)

    def finished(self, out: Int[Array, "batch count"]) -> Array:
        return jnp.isin(out[:, -1], jnp.asarray(self.stops))

    def _choose(self, logits: Float[Array, "batch vocab"], key: PRNGKeyArray) -> Array:
        if self.temperature is None:
            return logits.argmax(-1)
        logits = logits / self.temperature
        if self.top_k is not None:
            least = jax.lax.top_k(logits, min(self.top_k, logits.shape[-1]))[0][:, -1:]
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        if self.top_p is not None:
            ranked = -jnp.sort(-logits)
            probabilities = jax.nn.softmax(ranked)
            needed = jnp.cumsum(probabilities, -1) - probabilities < self.top_p
            least = jnp.where(needed, ranked, jnp.inf).min(-1, keepdims=True)
            logits = jnp.where(logits >= least, logits, -jnp.inf)
        return jax.random.categorical(key, logits)
