"""Phi-3."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models import _rope
from zoo.models._decoders import rotary_decoder as decoder
from zoo.models._family import Family
from zoo.models._layering import Names
from zoo.nn._language_model import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Phi3Config(decoder.GroupedConfig):
    """The sizes of a `Phi3`. Its `rotary` may turn a fraction of each head.

    Args:
        sliding_window: a token sees only those fewer than this many before it.
        dropout: of each part's output.
        pad_id: the token that transformers pads with.
    """

    norm_eps: float = 1e-5
    sliding_window: int | None = None
    dropout: float = 0.0
    pad_id: int | None = None


class Phi3(AbstractLanguageModel):
    """Llama's mathematics, from checkpoints that fuse its projections.

    Args:
        config: a `Phi3Config`.
        key: for the initial values.
    """

    def __init__(self, config: Phi3Config, *, key: PRNGKeyArray):
        def block(_: None, k1: PRNGKeyArray, k2: PRNGKeyArray) -> nn.Block:
            attention = decoder.attention(config, k1, window=config.sliding_window)
            feed_forward = decoder.feed_forward(config, k2)
            return decoder.block(config, attention, feed_forward, dropout=config.dropout)

        self.embedding, self.blocks, self.head = decoder.parts(config, block, key)
        self.norm, self.config = decoder.norm(config), config


_KEYS = decoder.GROUPED_KEYS | {
    "sliding_window": "sliding_window",
    "dropout": "resid_pdrop",
    "pad_id": "pad_token_id",
}
_DEFAULTS = {
    "vocab_size": 32064,
    "hidden_size": 3072,
    "intermediate_size": 8192,
    "max_position_embeddings": 4096,
    "bos_token_id": 1,
    "eos_token_id": 32000,
    "pad_token_id": 32000,
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Phi3Config:
    # For this model type, transformers has only LongRoPE, and takes "yarn" for a name of that.
    hf.require(_rope.settings_in(stored), rope_type=("default",), type=("default",))
    hf.require(stored, attention_bias=(False,), mlp_bias=(False,), lm_head_bias=(False,))
    return Phi3Config(**decoder.read({**_DEFAULTS, **stored}, "Phi3", _KEYS, partial=True))


def _names(c: Phi3Config) -> Names:
    kv_heads = c.num_kv_heads or c.num_heads
    heads = {"attention.query": c.num_heads, "attention.key": kv_heads, "attention.value": kv_heads}
    block: Names = {
        **decoder.ATTENTION_NAMES,
        **decoder.DENSE_NAMES,
        **hf.fused("self_attn.qkv_proj", heads),
        **hf.fused("mlp.gate_up_proj", {"feed_forward.gate": 1, "feed_forward.up": 1}),
    }
    return decoder.names(c, lambda _: block)


FAMILY = Family(
    model=Phi3,
    model_types=("phi3",),
    read_config=_read,
    write_config=lambda c: decoder.write(c, "phi3", "Phi3", _KEYS),
    names=_names,
    example=lambda n: Phi3Config(**decoder.example_sizes(n), rotary=nn.Rotary(fraction=0.5)),
    other_settings=f"{decoder.OTHER_SETTINGS}|auto_map|embd_pdrop|(attention|mlp|lm_head)_bias",
    checkpoints={"phi3": "microsoft/Phi-3-mini-4k-instruct"},
    **decoder.FAMILY_OPTIONS,
)
