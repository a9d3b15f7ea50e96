"""GPT-NeoX, and with it Pythia."""

import dataclasses

import equinox as eqx
import jax
from jaxtyping import Array, PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS, attention_options, layer_options
from zoo.models._decoders.config import DecoderConfig
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPTNeoXConfig(DecoderConfig):
    """The sizes of a `GPTNeoX`. By default its `rotary` turns a quarter of each head.

    Args:
        parallel: whether a block's two parts both read its input.
        attention_bias: whether the attention's projections have biases.
        dropout: of the embeddings and of each part's output.
    """

    activation: str = "gelu"
    norm_eps: float = 1e-5
    rotary: nn.Rotary = dataclasses.field(default_factory=lambda: nn.Rotary(fraction=0.25))
    parallel: bool = True
    attention_bias: bool = True
    dropout: float = 0.0


class GPTNeoX(AbstractLanguageModel):
    """A causal language model with LayerNorm, whose attention and feed-forward run side by side.

    Args:
        config: a `GPTNeoXConfig`.
        key: for the initial values.
    """

    dropout: eqx.nn.Dropout

    def __init__(self, config: GPTNeoXConfig, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm() -> nn.LayerNorm:
            return nn.LayerNorm(dim, c.norm_eps)

        def block(key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            attention = nn.Attention(
                dim,
                c.num_heads,
                causal=True,
                rotary=c.rotary,
                use_bias=c.attention_bias,
                **attention_options(c),
                key=k1,
            )
            feed_forward = nn.FeedForward(
                dim,
                c.intermediate_size,
                ACTIVATIONS[c.activation],
                use_bias=True,
                **layer_options(c),
                key=k2,
            )
            return nn.Block(
                attention,
                feed_forward,
                norm(),
                norm(),
                parallel=c.parallel,
                dropout=c.dropout,
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = nn.Stack(block, c.num_layers, remat=c.remat, key=keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
        self.dropout = eqx.nn.Dropout(c.dropout)

    def embed_rows(
        self, rows: Array, positions: Array, *, key: PRNGKeyArray | None = None
    ) -> Array:
        return self.dropout(rows, key=key)
