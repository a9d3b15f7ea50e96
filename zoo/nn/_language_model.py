"""The shape of a language model. It is public as `zoo.models.AbstractLanguageModel`."""

from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo._base import inherits
from zoo._kernels import soft_capped
from zoo._sharding import constrain_sequence
from zoo.nn._keys import split_key
from zoo.nn._parts import call_part, call_with_loss
from zoo.nn._positions import in_range_where_masked, positions_for


class AbstractLanguageModel(eqx.Module):
    """An embedding, causal blocks, a norm and a head. A subclass sets those in its `__init__`.

    That shape is what lets `zoo.losses.language_modeling` hold only a chunk of the logits, and
    `zoo.generate` keep a cache. To change the input of the blocks or the logits, override
    `embed_rows`, `block_inputs` or `read_out`. If a subclass overrides `__call__`, `features` or
    `features_and_loss`, both call it as they would any other model, which is slower.

    Args:
        embedding: a `zoo.nn.Embedding`.
        blocks: a `zoo.nn.Stack` of `zoo.nn.Block`, or another module that takes their arguments.
        norm: is applied after the blocks.
        head: a `zoo.nn.OutputHead`, or None to use the embedding's table.
        config: a frozen dataclass with `vocab_size` and `max_length`. If it has a
            `balancing_weight`, the loss adds the blocks' auxiliary loss times that.
    """

    embedding: Any
    blocks: Any
    norm: Any
    head: Any
    config: Any = eqx.field(static=True)

    def embed_rows(
        self,
        rows: Float[Array, "time dim"],
        positions: Int[Array, " time"],
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time dim"]:
        """The first block's input; by default, `rows`. It must treat each token on its own.

        Args:
            rows: the tokens' rows of the embedding.
            positions: the tokens' positions.
            key: for dropout.
        """
        return rows

    def block_inputs(
        self, tokens: Int[Array, " time"], embedded: Float[Array, "time dim"]
    ) -> dict[str, Array]:
        """Further keywords for the blocks; by default none. It must treat each token on its own.

        Args:
            tokens: the sequence.
            embedded: the first block's input.
        """
        return {}

    def read_out(self, features: Float[Array, "time dim"]) -> Float[Array, "time vocab_size"]:
        """The logits. It must treat each token on its own.

        Args:
            features: the hidden states after the norm.
        """
        if self.head is None:
            return soft_capped(self.embedding.logits(features), self._logit_cap)
        return soft_capped(call_part(self.head, features), self._logit_cap)

    def __call__(
        self,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time vocab_size"]:
        """Logits for the token after each of one sequence's.

        Args:
            tokens: the sequence.
            mask: False at padding.
            positions: by default they count from the first unmasked token, and anew in each
                segment.
            segment_ids: for packed sequences. A token sees only its own segment.
            key: for dropout.
        """
        return self.read_out(self.features(tokens, mask, positions, segment_ids, key=key))

    def features(
        self,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time dim"]:
        """The hidden states that the head reads.

        `tokens`, `mask`, `positions`, `segment_ids` and `key` are as in a call.
        """
        return self.features_and_loss(tokens, mask, positions, segment_ids, key=key)[0]

    def features_and_loss(
        self,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
        positions: Int[Array, " time"] | None = None,
        segment_ids: Int[Array, " time"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        """`features`, and the mean of the blocks' auxiliary losses: 0 without experts.

        `tokens`, `mask`, `positions`, `segment_ids` and `key` are as in a call.
        """
        rows = call_part(
            self.embedding, in_range_where_masked(tokens, mask, self.config.vocab_size)
        )
        return self._from_rows(rows, tokens, mask, positions, segment_ids, key)

    def _from_rows(
        self,
        rows: Float[Array, "time dim"],
        tokens: Int[Array, " time"],
        mask: Array | None = None,
        positions: Array | None = None,
        segment_ids: Array | None = None,
        key: PRNGKeyArray | None = None,
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        positions = positions_for(tokens, mask, positions, segment_ids, self._position_limit)
        keys = split_key(key, 2)
        x = constrain_sequence(self.embed_rows(rows, positions, key=keys[0]))
        options = {"mask": mask, "positions": positions, "segment_ids": segment_ids}
        options |= self.block_inputs(in_range_where_masked(tokens, mask, self.config.vocab_size), x)
        x, loss = call_with_loss(self.blocks, x, key=keys[1], **options)
        return constrain_sequence(call_part(self.norm, x)), loss

    @property
    def _position_limit(self) -> int | None:
        return None

    @property
    def _logit_cap(self) -> float | None:
        return None


def has_standard_shape(model: Any) -> bool:
    """Whether a model's logits come from its parts just as `AbstractLanguageModel` says."""
    return inherits(model, AbstractLanguageModel, "__call__", "features", "features_and_loss")
