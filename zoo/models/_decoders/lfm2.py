"""LFM2."""

import dataclasses

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._config import layer_options
from zoo.models._decoders.config import GroupedConfig
from zoo.models._decoders.parts import causal_attention, gated_feed_forward
from zoo.models._layering import repeated, stacked
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class LFM2Config(GroupedConfig):
    """The sizes of an `LFM2`.

    Args:
        conv_layers: whether each block has a convolution in the place of attention. The pattern
            repeats.
        kernel_size: of the convolutions.
        conv_bias: whether they and their projections have biases.
    """

    norm_eps: float = 1e-5
    tie_embeddings: bool = True
    conv_layers: tuple[bool, ...] = (True, True, False)
    kernel_size: int = 3
    conv_bias: bool = False


class LFM2(AbstractLanguageModel):
    """Qwen3 with a gated short convolution in the place of most of its attention.

    Args:
        config: an `LFM2Config`.
        key: for the initial values.
    """

    def __init__(self, config: LFM2Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def norm(size: int = dim) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps)

        def mixer(is_conv: bool, key: PRNGKeyArray) -> nn.GatedShortConv | nn.Attention:
            if is_conv:
                return nn.GatedShortConv(
                    dim, c.kernel_size, c.conv_bias, **layer_options(c), key=key
                )
            return causal_attention(c, rotary=c.rotary, qk_norm=norm, key=key)

        def block(is_conv: bool, key: PRNGKeyArray) -> nn.Block:
            k1, k2 = jax.random.split(key)
            feed_forward = gated_feed_forward(c, c.intermediate_size, key=k2)
            return nn.Block(
                mixer(is_conv, k1),
                feed_forward,
                norm(),
                norm(),
                sequence_parallel=c.sequence_parallel,
            )

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = stacked(repeated(c.conv_layers, c.num_layers), block, c.remat, keys[1])
        self.norm, self.head, self.config = norm(), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
