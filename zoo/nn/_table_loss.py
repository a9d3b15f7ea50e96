"""Cross-entropy straight from hidden states and a vocabulary's table."""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, Shaped

from zoo._kernels.blockwise import soft_capped
from zoo._kernels.cross_entropy import cross_entropy, sum_in_chunks
from zoo._sharding.batch import constrain_batch
from zoo._sharding.constraints import gathered
from zoo._sharding.layout import with_arrays
from zoo.nn._vocabulary import AbstractVocabulary


def total_loss(
    table: AbstractVocabulary, hidden: Array, targets: Array, counted: Array, cap: float | None
) -> Float[Array, ""]:
    losses = cross_entropy(
        soft_capped(table._padded_logits(hidden), cap), targets, table.vocab_size
    )
    return jnp.where(counted, losses, 0).sum()


class TablePerShard:
    """A vocabulary's table, with a leading axis for the shards of the batch.

    Each device adds up its own gradient, over chunks of logits and over both uses of a tied
    table, and devices are summed once, at the end.
    """

    def __init__(self, table: AbstractVocabulary, shards: int):
        weight = gathered(table).weight
        self.table, self.shards = table, shards
        self.weights = constrain_batch(jnp.broadcast_to(weight, (shards, *weight.shape)))

    def look_up(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time dim"]:
        rows = self._map(lambda table, ids: table(ids), self.weights, self._by_shard(tokens))
        return rows.reshape(*tokens.shape, -1)

    def total_loss(
        self, hidden: Array, targets: Array, counted: Array, cap: float | None
    ) -> Float[Array, ""]:
        def of_chunk(weights: Array, hidden: Array, data: tuple[Array, Array]) -> Array:
            return self._map(functools.partial(total_loss, cap=cap), weights, hidden, *data).sum()

        hidden, data = jax.tree.map(self._by_shard, (hidden, (targets, counted)))
        return sum_in_chunks(of_chunk, self.weights, hidden, data)

    def _by_shard(self, x: Shaped[Array, "batch time *rest"]) -> Shaped[Array, "shards rows *rest"]:
        return constrain_batch(jnp.reshape(x, (self.shards, -1, *x.shape[2:])))

    def _map(self, function: Callable[..., Array], weights: Array, *rows: Array) -> Array:
        def one(weight: Array, *rows: Array) -> Array:
            return function(with_arrays(self.table, [weight]), *rows)

        return constrain_batch(jax.vmap(one)(*constrain_batch((weights, *rows))))
