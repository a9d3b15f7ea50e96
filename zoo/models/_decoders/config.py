"""What the configs of the decoders with rotary positions share."""

import dataclasses

from zoo import nn
from zoo.models._config import TransformerConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class DecoderConfig(TransformerConfig):
    """What all their configs have.

    Args:
        vocab_size: the number of tokens.
        hidden_size: the width of the residual stream.
        num_layers: the number of blocks.
        num_heads: the number of attention heads.
        intermediate_size: the feed-forward layers' width.
        max_length: the longest text that `zoo.generate` will make.
        activation: "gelu", "gelu_new", "relu" or "silu".
        norm_eps: is added to the norms' variances.
        rotary: the rotary embedding of positions.
        tie_embeddings: whether the embedding's table also gives the logits.
        bos_id: the token that starts a text.
        eos_id: the token that ends one, or several.
        init_std: of the normal distribution that weights are drawn from.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
    """

    vocab_size: int = 32000
    hidden_size: int = 4096
    num_layers: int = 32
    num_heads: int = 32
    intermediate_size: int = 11008
    max_length: int = 2048
    activation: str = "silu"
    norm_eps: float = 1e-6
    rotary: nn.Rotary = dataclasses.field(default_factory=nn.Rotary)
    tie_embeddings: bool = False
    init_std: float = 0.02
    bos_id: int | None = None
    eos_id: int | tuple[int, ...] | None = None
    split_bias: bool = False


@dataclasses.dataclass(frozen=True, kw_only=True)
class GroupedConfig(DecoderConfig):
    """For those whose queries may share keys and values.

    Args:
        num_kv_heads: the number of key and value heads; by default `num_heads`.
        head_size: by default `hidden_size // num_heads`.
    """

    num_kv_heads: int | None = None
    head_size: int | None = None
