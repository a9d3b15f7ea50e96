"""A language model's cross-entropy from its hidden states, a chunk of the logits at a time."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PyTree, Shaped

from zoo._base import inherits
from zoo._kernels import cross_entropy, soft_capped, sum_in_chunks
from zoo._sharding import constrain_batch, gathered, left_to_the_compiler
from zoo.nn._language_model import AbstractLanguageModel
from zoo.nn._parts import call_part
from zoo.nn._vocabulary import Embedding, OutputHead


def table_of(model: AbstractLanguageModel) -> Any:
    """The layer that gives the logits."""
    return model.embedding if model.head is None else model.head


def token_losses(
    model: AbstractLanguageModel, hidden: Float[Array, "rows dim"], targets: Array, counted: Array
) -> Float[Array, " rows"]:
    """Of the logits that the model's `read_out` gives."""
    table, ours = table_of(model), Embedding if model.head is None else OutputHead
    if inherits(model, AbstractLanguageModel, "read_out") and inherits(
        table, ours, "__call__", "logits"
    ):  # with their padding, which keeps them split evenly
        logits = soft_capped(table._padded_logits(hidden), model._logit_cap)
        classes = table.vocab_size
    else:
        logits = model.read_out(hidden)
        classes = logits.shape[-1]
    return jnp.where(counted, cross_entropy(logits, targets, classes), 0)


class TablePerShard:
    """A model's table, with a leading axis for the shards of the batch.

    Each device adds up its own gradient, over chunks of logits and over both uses of a tied
    table, and devices are summed once, at the end.
    """

    def __init__(self, model: AbstractLanguageModel, shards: int):
        self.model, self.shards = model, shards
        weights, self.rest = eqx.partition(gathered(table_of(model)), eqx.is_inexact_array)
        self.weights = self._split(
            jax.tree.map(lambda a: jnp.broadcast_to(a, (shards, *a.shape)), weights)
        )

    def look_up(self, tokens: Int[Array, "batch time"]) -> Float[Array, "batch time dim"]:
        rows = self._map(call_part, self.weights, self._by_shard(tokens))
        return rows.reshape(*tokens.shape, -1)

    def total_loss(self, hidden: Array, targets: Array, counted: Array) -> Float[Array, ""]:
        def of_shard(table: Any, *rows: Array) -> Array:
            return token_losses(eqx.tree_at(table_of, self.model, table), *rows).sum()

        def of_chunk(weights: PyTree, hidden: Array, data: tuple[Array, Array]) -> Array:
            return self._map(of_shard, weights, hidden, *data).sum()

        def of_batch(weights: PyTree, *batch: Array) -> Array:
            hidden, *data = map(self._by_shard, batch)
            padded_rows = [x.shape[1] for x in jax.tree.leaves(weights) if x.ndim > 1]
            classes = max([self.model.config.vocab_size, *padded_rows])
            return sum_in_chunks(of_chunk, weights, hidden, data, classes)

        return left_to_the_compiler(of_batch, self.weights, hidden, targets, counted)

    def _by_shard(self, x: Shaped[Array, "batch time *rest"]) -> Shaped[Array, "shards rows *rest"]:
        return self._split(jnp.reshape(x, (self.shards, -1, *x.shape[2:])))

    def _map(self, function: Callable[..., Array], weights: PyTree, *rows: Array) -> Array:
        def one(weights: PyTree, *rows: Array) -> Array:
            return function(eqx.combine(weights, self.rest), *rows)

        return self._split(jax.vmap(one)(*self._split((weights, *rows))))

    def _split(self, tree: PyTree) -> PyTree:
        return constrain_batch(tree) if self.shards > 1 else tree
