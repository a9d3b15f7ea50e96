"""OLMo 2."""

import dataclasses

from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._decoders import rotary_decoder as decoder
from zoo.models._family import Family
from zoo.nn._language_model import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class OLMo2Config(decoder.GroupedConfig):
    """The sizes of an `OLMo2`.

    Args:
        attention_bias: whether the attention's projections have biases.
    """

    norm_eps: float = 1e-5
    attention_bias: bool = False


class OLMo2(AbstractLanguageModel):
    """Llama with norms on each part's output instead of its input, and on queries and keys.

    Args:
        config: an `OLMo2Config`.
        key: for the initial values.
    """

    def __init__(self, config: OLMo2Config, *, key: PRNGKeyArray):
        c = config

        def block(_: None, k1: PRNGKeyArray, k2: PRNGKeyArray) -> nn.Block:
            attention = decoder.attention(
                c, k1, qk_norm_eps=c.norm_eps, qk_norm_across_heads=True, use_bias=c.attention_bias
            )
            before = dict.fromkeys(["attention_norm", "feed_forward_norm"])
            after = {"after_attention": decoder.norm(c), "after_feed_forward": decoder.norm(c)}
            return decoder.block(c, attention, decoder.feed_forward(c, k2), **before, **after)

        self.embedding, self.blocks, self.head = decoder.parts(c, block, key)
        self.norm, self.config = decoder.norm(c), config


_KEYS = decoder.GROUPED_KEYS | {"attention_bias": "attention_bias"}
_DEFAULTS = {"vocab_size": 50304, "eos_token_id": 50279}
_NAMES = (
    decoder.ATTENTION_NAMES
    | decoder.DENSE_NAMES
    | {
        "after_attention": "post_attention_layernorm",
        "after_feed_forward": "post_feedforward_layernorm",
    }
)

FAMILY = Family(
    model=OLMo2,
    model_types=("olmo2",),
    read_config=lambda stored, _: OLMo2Config(
        **decoder.read({**_DEFAULTS, **stored}, "Olmo2", _KEYS)
    ),
    write_config=lambda c: decoder.write(c, "olmo2", "Olmo2", _KEYS),
    names=lambda c: decoder.names(c, lambda _: _NAMES),
    example=lambda n: OLMo2Config(**decoder.example_sizes(n)),
    other_settings=decoder.OTHER_SETTINGS,
    checkpoints={"olmo2": "allenai/OLMo-2-0425-1B"},
    **decoder.FAMILY_OPTIONS,
)
