"""The shape of an encoder-decoder."""

import abc
import dataclasses
from typing import Any

import equinox as eqx
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray

from zoo.models._config import TransformerConfig
from zoo.nn import call_part, positions_for, split_key


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderDecoderConfig(TransformerConfig):
    """What all their configs have.

    Args:
        vocab_size: the number of tokens.
        hidden_size: the width of the residual streams.
        num_layers: the number of the encoder's blocks.
        num_decoder_layers: the number of the decoder's.
        num_heads: the number of attention heads.
        intermediate_size: the feed-forward layers' width.
        activation: "gelu", "gelu_new", "relu" or "silu".
        dropout: of the embeddings and of each part's output.
        feed_forward_dropout: of the feed-forward layers' hidden features.
        start_id: the decoder's first token.
        eos_id: the token that ends its text, or several.
    """

    vocab_size: int = 32128
    hidden_size: int = 512
    num_layers: int = 6
    num_decoder_layers: int = 6
    num_heads: int = 8
    intermediate_size: int = 2048
    activation: str = "gelu"
    dropout: float = 0.0
    feed_forward_dropout: float = 0.0
    start_id: int = 0
    eos_id: int | tuple[int, ...] | None = None


class AbstractEncoderDecoder(eqx.Module):
    """An encoder, and a causal decoder that attends to it. A subclass sets the decoder's parts.

    It defines `encode`, and may override `embed_rows`, `score_bias` and `read_out`. `zoo.generate`
    then keeps a cache, unless `__call__` or `decode` is overridden too.

    Args:
        embedding: a `zoo.nn.Embedding`.
        decoder: a `zoo.nn.Stack` of `zoo.nn.Block`, each with a `cross_attention`.
        decoder_norm: is applied after those, unless it is None.
        head: a `zoo.nn.OutputHead`, or None to use the embedding's table.
        config: a frozen dataclass with `vocab_size`, `start_id`, and the decoder's `max_length`,
            which may be None.
    """

    embedding: Any
    decoder: Any
    decoder_norm: Any
    head: Any
    config: Any = eqx.field(static=True)

    @abc.abstractmethod
    def encode(
        self,
        inputs: Array,
        mask: Bool[Array, " keys"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "keys dim"]:
        """The encoder's last hidden states. `inputs`, `mask` and `key` are as in a call."""

    def embed_rows(
        self,
        rows: Float[Array, "time dim"],
        positions: Int[Array, " time"],
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time dim"]:
        """The decoder's input; by default, the embedding's `rows`.

        It must treat each token on its own. `positions` are theirs, and `key` is for dropout.
        """
        return rows

    def score_bias(
        self, queries: Int[Array, " time"], keys: Int[Array, " keys"]
    ) -> Float[Array, "heads time keys"] | None:
        """For the decoder's attention between the places `queries` and `keys`; by default None."""
        return None

    def read_out(self, features: Float[Array, "time dim"]) -> Float[Array, "time vocab_size"]:
        """The logits, from the decoder's `features`. It must treat each token on its own."""
        if self.head is None:
            return self.embedding.logits(features)
        return call_part(self.head, features)

    def decode(
        self,
        memory: Float[Array, "keys dim"],
        decoder_tokens: Int[Array, " time"],
        mask: Bool[Array, " keys"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time vocab_size"]:
        """The logits, given the `memory` from `encode`.

        `decoder_tokens`, `mask` and `key` are as in a call.
        """
        positions = positions_for(decoder_tokens, None, None, None, self.config.max_length)
        keys, bias = split_key(key, 3), self.score_bias(positions, positions)
        x = self.embed_rows(call_part(self.embedding, decoder_tokens), positions, key=keys[0])
        x = call_part(
            self.decoder, x, memory=memory, memory_mask=mask, score_bias=bias, key=keys[1]
        )
        x = x if self.decoder_norm is None else call_part(self.decoder_norm, x)
        return self.read_out(self._dropped(x, keys[2]))

    def _dropped(self, features: Array, key: PRNGKeyArray | None) -> Array:
        """The decoder's last hidden states after any dropout."""
        return features

    def __call__(
        self,
        inputs: Array,
        decoder_tokens: Int[Array, " time"],
        mask: Bool[Array, " keys"] | None = None,
        *,
        key: PRNGKeyArray | None = None,
    ) -> Float[Array, "time vocab_size"]:
        """Logits for the token after each of the decoder's.

        Args:
            inputs: the encoder's tokens, or a spectrogram of shape `(mels, frames)`.
            decoder_tokens: the text so far, from its start token on.
            mask: False at the padding of the encoder's tokens.
            key: for dropout.
        """
        keys = split_key(key, 2)
        return self.decode(
            self.encode(inputs, mask, key=keys[0]), decoder_tokens, mask, key=keys[1]
        )
