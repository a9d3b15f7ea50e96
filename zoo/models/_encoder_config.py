"""What the configs of the bidirectional transformers share, of text and of images."""

import dataclasses

from zoo.models._config import TransformerConfig


@dataclasses.dataclass(frozen=True, kw_only=True)
class EncoderConfig(TransformerConfig):
    """What all their configs have.

    Args:
        hidden_size: the width of the residual stream.
        num_layers: the number of blocks.
        num_heads: the number of attention heads.
        intermediate_size: the feed-forward layers' width.
        activation: "gelu", "gelu_new", "relu" or "silu".
        norm_eps: is added to the norms' variances.
        dropout: of the embeddings and of each part's output.
        labels: the names of the classes.
        init_std: of the normal distribution that weights are drawn from.
        split_bias: splits the biases of column layers. Otherwise all biases are replicated.
    """

    hidden_size: int = 768
    num_layers: int = 12
    num_heads: int = 12
    intermediate_size: int = 3072
    activation: str = "gelu"
    norm_eps: float = 1e-12
    dropout: float = 0.0
    init_std: float = 0.02
    labels: tuple[str, ...] | None = None
    split_bias: bool = False
