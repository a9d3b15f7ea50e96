"""Embeddings and output heads, split by vocabulary."""

from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, Int, PRNGKeyArray

from zoo._base import UsageError, check_count
from zoo._kernels import is_quantized, project, take_rows
from zoo._sharding import (
    COLUMN,
    Split,
    ambient_sizes,
    check_split,
    constrain,
    constrain_to,
    gathered,
    param,
    split_of,
)
from zoo.nn._weights import scaled_normal

# Rows are padded with zeros to a multiple of this, which 2, 3, 4, 6, 8, 12 and 16 divide.
PAD_TO = 48


class AbstractVocabulary(eqx.Module):
    """A table with a row for each token. Its padding gets no gradient and reaches no caller."""

    weight: Float[Array, "padded dim"] = param(lambda self: self.split, ndim=2)
    vocab_size: int = eqx.field(static=True)
    split: Split = eqx.field(static=True)

    def _padded_logits(self, x: Float[Array, "*any dim"]) -> Float[Array, "*any padded"]:
        weight = gathered(self).weight
        return self._split_last(project(x, weight, jnp.promote_types(weight.dtype, jnp.float32)))

    def logits(self, x: Float[Array, "*any dim"]) -> Float[Array, "*any vocab_size"]:
        """The product with every token's row, in float32, split by vocabulary.

        Args:
            x: hidden states.
        """
        return self._split_last(self._padded_logits(x)[..., : self.vocab_size])

    def _split_last(self, y: Array) -> Array:
        # Unevenly if need be: zoo.constrain would gather 50,257 logits whole.
        by_rows = ("tensor",) in split_of(self, "weight").groups[:1]
        return constrain_to(y, [("tensor",)]) if by_rows and "tensor" in ambient_sizes() else y


def _table(vocab_size: int, dim: int, std: float, dtype: Any, key: PRNGKeyArray) -> Array:
    check_count("vocab_size", vocab_size)
    check_count("dim", dim)
    # Drawn with the padding and then masked, so that each device draws only its own rows.
    rows = jnp.arange(vocab_size + -vocab_size % PAD_TO)[:, None]
    table = jnp.where(rows < vocab_size, scaled_normal(key, (len(rows), dim), std), 0)
    return table.astype(dtype or table.dtype)


class Embedding(AbstractVocabulary):
    """Looks tokens up. For a tied output head, call `embedding.logits(x)`.

    A token outside the vocabulary gives NaN, which stops `fit`, instead of another's row.

    Args:
        vocab_size: the number of tokens.
        dim: the size of each token's vector.
        dtype: of the table; by default float32.
        split: by default, `tensor` splits the vocabulary.
        init_std: of the normal distribution that the table is drawn from.
        key: for the initial values.
    """

    tokenwise = True

    def __init__(
        self,
        vocab_size: int,
        dim: int,
        dtype: Any = None,
        *,
        split: Split = COLUMN,
        init_std: float = 0.02,
        key: PRNGKeyArray,
    ):
        self.weight = _table(vocab_size, dim, init_std, dtype, key)
        self.vocab_size, self.split = vocab_size, check_split(split, "split")

    def __call__(
        self, tokens: Int[Array, "*any"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*any dim"]:
        tokens = jnp.asarray(tokens)
        if not jnp.issubdtype(tokens.dtype, jnp.integer):
            raise UsageError(f"Tokens must be integers, but have type {tokens.dtype}.")
        tokens = tokens.astype(jnp.int32)
        table = gathered(self).weight
        if is_quantized(table):
            x = table[tokens.clip(0, len(table) - 1)]
        else:
            x = take_rows(table, tokens, "clip")
        x = constrain(x, Split(None))
        return jnp.where(((tokens >= 0) & (tokens < self.vocab_size))[..., None], x, jnp.nan)


class OutputHead(AbstractVocabulary):
    """An untied map from hidden states to exactly `vocab_size` logits.

    Args:
        dim: the size of a hidden state.
        vocab_size: the number of tokens.
        dtype: of the table; by default float32.
        split: by default, `tensor` splits the vocabulary.
        init_std: of the normal distribution that the table is drawn from.
        key: for the initial values.
    """

    tokenwise = True
    _multiplies = True

    def __init__(
        self,
        dim: int,
        vocab_size: int,
        dtype: Any = None,
        *,
        split: Split = COLUMN,
        init_std: float = 0.02,
        key: PRNGKeyArray,
    ):
        self.weight = _table(vocab_size, dim, init_std, dtype, key)
        self.vocab_size, self.split = vocab_size, check_split(split, "split")

    def __call__(
        self, x: Float[Array, "*any dim"], *, key: PRNGKeyArray | None = None
    ) -> Float[Array, "*any vocab_size"]:
        return self.logits(x)
