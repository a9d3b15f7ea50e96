"""Gemma 2."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models import _rope
from zoo.models._decoders import rotary_decoder as decoder
from zoo.models._family import Family
from zoo.models._layering import repeated
from zoo.nn._language_model import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma2Config(decoder.GroupedConfig):
    """The sizes of a `Gemma2`.

    Args:
        sliding_window: in a local layer, a token sees only those fewer than this many before it.
        local_layers: which layers are local, as a pattern that repeats.
        query_scalar: scores are divided by its square root.
        score_cap: the soft cap of attention scores.
        logit_cap: that of the logits.
        attention_bias: whether the attention's projections have biases.
    """

    activation: str = "gelu_pytorch_tanh"
    tie_embeddings: bool = True
    sliding_window: int | None = 4096
    local_layers: tuple[bool, ...] = (True, False)
    query_scalar: float = 256
    score_cap: float | None = 50.0
    logit_cap: float | None = 30.0
    attention_bias: bool = False


class AbstractGemma(AbstractLanguageModel):
    """Local and global layers, a norm on both sides of each part, and a scaled embedding."""

    def __init__(self, config: Gemma2Config, *, key: PRNGKeyArray):
        c = config

        def norm(size: int = c.hidden_size) -> nn.RMSNorm:
            return nn.RMSNorm(size, c.norm_eps, zero_centred=True)

        def block(local: bool, k1: PRNGKeyArray, k2: PRNGKeyArray) -> nn.Block:
            attention = decoder.attention(
                c,
                k1,
                window=c.sliding_window if local else None,
                scale=c.query_scalar**-0.5,
                soft_cap=c.score_cap,
                use_bias=c.attention_bias,
                **self._attention_options(c, local, norm),
            )
            norms = ("attention_norm", "after_attention", "feed_forward_norm", "after_feed_forward")
            feed_forward = decoder.feed_forward(c, k2)
            return decoder.block(c, attention, feed_forward, **{name: norm() for name in norms})

        self.embedding, self.blocks, self.head = decoder.parts(c, block, key, kinds(c))
        self.norm, self.config = norm(), config

    @staticmethod
    def _attention_options(config: Any, local: bool, norm: Any) -> dict[str, Any]:
        return {}

    def embed_rows(
        self, rows: Array, positions: Array, *, key: PRNGKeyArray | None = None
    ) -> Array:
        return rows * jnp.asarray(self.config.hidden_size**0.5, rows.dtype)

    @property
    def _logit_cap(self) -> float | None:
        return self.config.logit_cap


class Gemma2(AbstractGemma):
    """A causal language model whose local and global layers take turns, with soft caps.

    Args:
        config: a `Gemma2Config`.
        key: for the initial values.
    """

    def __init__(self, config: Gemma2Config, *, key: PRNGKeyArray):
        super().__init__(config, key=key)


def kinds(c: Gemma2Config) -> list[bool]:
    return repeated(c.local_layers, c.num_layers)


KEYS = decoder.GROUPED_KEYS | {
    "activation": "hidden_activation",
    "sliding_window": "sliding_window",
    "query_scalar": "query_pre_attn_scalar",
    "logit_cap": "final_logit_softcapping",
    "score_cap": "attn_logit_softcapping",
    "attention_bias": "attention_bias",
}
DEFAULTS = {
    "vocab_size": 256000,
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "max_position_embeddings": 8192,
    "bos_token_id": 2,
    "eos_token_id": 1,
}
OTHER_SETTINGS = (
    f"{decoder.OTHER_SETTINGS}|hidden_act|cache_implementation|sliding_window_(size|pattern)"
    "|use_bidirectional_attention"
)
_NAMES = (
    decoder.ATTENTION_NAMES
    | decoder.DENSE_NAMES
    | {
        "after_attention": "post_attention_layernorm",
        "feed_forward_norm": "pre_feedforward_layernorm",
        "after_feed_forward": "post_feedforward_layernorm",
    }
)


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Gemma2Config:
    stored = {**DEFAULTS, **stored}
    hf.architecture(stored, "Gemma2ForCausalLM")
    hf.require(stored, use_bidirectional_attention=(False,), is_causal=(True,))
    return Gemma2Config(
        **hf.read_keys(stored, KEYS),
        rotary=_rope.read(_rope.settings_in(stored), stored["max_position_embeddings"]),
        local_layers=hf.read_local_layers(stored, (True, False)),
    )


def _example(n: int) -> Gemma2Config:
    sizes: dict[str, Any] = decoder.example_sizes(n) | {"num_layers": 2 * n}
    return Gemma2Config(**sizes, sliding_window=3, query_scalar=8, score_cap=2.0, logit_cap=3.0)


FAMILY = Family(
    model=Gemma2,
    model_types=("gemma2",),
    read_config=_read,
    write_config=lambda c: (
        decoder.write(c, "gemma2", "Gemma2", KEYS) | hf.write_local_layers(kinds(c))
    ),
    names=lambda c: decoder.names(c, lambda _: _NAMES, kinds(c)),
    example=_example,
    other_settings=OTHER_SETTINGS,
    checkpoints={"gemma2": "google/gemma-2-2b"},
    **decoder.FAMILY_OPTIONS,
)
