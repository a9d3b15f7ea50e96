"""GPT-2."""

import dataclasses
from typing import Any

import equinox as eqx
import jax
from jaxtyping import Array, Float, PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS, TransformerConfig
from zoo.nn import AbstractLanguageModel, add_rows, scaled_normal


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPT2Config(TransformerConfig):
    """The sizes of a `GPT2`. The defaults are the smallest GPT-2's, without dropout.

    Args:
        vocab_size: the number of tokens.
        hidden_size: the width of the residual stream.
        num_layers: the number of blocks.
        num_heads: the number of attention heads.
        intermediate_size: the feed-forward layers' width; by default four times `hidden_size`.
        max_length: the number of positions.
        activation: "gelu", "gelu_new", "relu" or "silu".
        norm_eps: is added to the norms' variances.
        dropout: of the embeddings and of each part's output.
        tie_embeddings: whether the embedding's table also gives the logits.
        bos_id: the token that starts a text.
        eos_id: the token that ends one, or several.
        init_std: of the normal distribution that weights are drawn from.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
        embedding_dropout: of the embeddings, if not `dropout`.
    """

    vocab_size: int = 50257
    hidden_size: int = 768
    num_layers: int = 12
    num_heads: int = 12
    intermediate_size: int | None = None
    max_length: int = 1024
    activation: str = "gelu_new"
    norm_eps: float = 1e-5
    dropout: float = 0.0
    tie_embeddings: bool = True
    init_std: float = 0.02
    bos_id: int | None = None
    eos_id: int | tuple[int, ...] | None = None
    split_bias: bool = False
    embedding_dropout: float | None = None


class GPT2(AbstractLanguageModel):
    """A causal language model with learned positions and LayerNorm.

    Args:
        config: a `GPT2Config`.
        key: for the initial values.
    """

    position_embedding: Float[Array, "max_length dim"]
    dropout: eqx.nn.Dropout

    def __init__(self, config: GPT2Config, *, key: PRNGKeyArray):
        c, dim, std, keys = config, config.hidden_size, config.init_std, jax.random.split(key, 4)

        def block(key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            hidden, activation = c.intermediate_size or 4 * dim, ACTIVATIONS[c.activation]
            # The residual stream sums 2 * num_layers outputs, so each starts that much smaller.
            options: dict[str, Any] = {
                "init_std": std,
                "output_std": std / (2 * c.num_layers) ** 0.5,
                "split_bias": c.split_bias,
            }
            return nn.Block(
                nn.Attention(
                    dim,
                    c.num_heads,
                    causal=True,
                    dropout=c.attention_dropout,
                    implementation=c.implementation,
                    use_bias=True,
                    **options,
                    key=k1,
                ),
                nn.FeedForward(dim, hidden, activation, **options, key=k2),
                nn.LayerNorm(dim, c.norm_eps),
                nn.LayerNorm(dim, c.norm_eps),
                dropout=c.dropout,
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=std, key=keys[0])
        self.position_embedding = scaled_normal(keys[1], (c.max_length, dim), std)
        self.dropout = eqx.nn.Dropout(
            c.dropout if c.embedding_dropout is None else c.embedding_dropout
        )
        self.blocks = nn.Stack(block, c.num_layers, remat=c.remat, key=keys[2])
        self.norm = nn.LayerNorm(dim, c.norm_eps)
        self.head = (
            None
            if c.tie_embeddings
            else nn.OutputHead(dim, c.vocab_size, init_std=std, key=keys[3])
        )
        self.config = config

    @property
    def _position_limit(self) -> int:
        return self.config.max_length

    def embed_rows(
        self, rows: Array, positions: Array, *, key: PRNGKeyArray | None = None
    ) -> Array:
        return self.dropout(add_rows(rows, self.position_embedding, positions), key=key)
