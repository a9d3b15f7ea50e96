"""Olmo 3."""

import dataclasses

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._decoders.olmo2 import OLMo2Config, olmo_block
from zoo.models._layering import repeated, stacked
from zoo.nn import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class OLMo3Config(OLMo2Config):
    """The sizes of an `OLMo3`: those of an `OLMo2Config`, and these.

    Args:
        local_layers: whether each block's attention has the window. The pattern repeats.
        sliding_window: there, a token sees only those fewer than this many before it.
        local_rotary: takes the place of `rotary` there.
    """

    local_layers: tuple[bool, ...] = (True, True, True, False)
    sliding_window: int | None = 4096
    local_rotary: nn.Rotary = dataclasses.field(default_factory=nn.Rotary)


class OLMo3(AbstractLanguageModel):
    """OLMo 2 with a sliding window in most of its blocks.

    Args:
        config: an `OLMo3Config`.
        key: for the initial values.
    """

    def __init__(self, config: OLMo3Config, *, key: PRNGKeyArray):
        c, dim, keys = config, config.hidden_size, jax.random.split(key, 3)

        def block(is_local: bool, key: PRNGKeyArray) -> nn.Block:
            if is_local:
                return olmo_block(c, c.local_rotary, c.sliding_window, key)
            return olmo_block(c, c.rotary, None, key)

        self.embedding = nn.Embedding(c.vocab_size, dim, init_std=c.init_std, key=keys[0])
        self.blocks = stacked(repeated(c.local_layers, c.num_layers), block, c.remat, keys[1])
        self.norm, self.head, self.config = nn.RMSNorm(dim, c.norm_eps), None, config
        if not c.tie_embeddings:
            self.head = nn.OutputHead(dim, c.vocab_size, init_std=c.init_std, key=keys[2])
