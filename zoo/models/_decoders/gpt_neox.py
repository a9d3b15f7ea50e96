"""GPT-NeoX, and with it Pythia."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import equinox as eqx
from jaxtyping import Array, PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models._decoders import rotary_decoder as decoder
from zoo.models._family import Family
from zoo.models._layering import Names
from zoo.nn._language_model import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class GPTNeoXConfig(decoder.DecoderConfig):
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
        c = config

        def norm() -> nn.LayerNorm:
            return nn.LayerNorm(c.hidden_size, c.norm_eps)

        def block(_: None, k1: PRNGKeyArray, k2: PRNGKeyArray) -> nn.Block:
            return decoder.block(
                c,
                decoder.attention(c, k1, use_bias=c.attention_bias),
                decoder.feed_forward(c, k2, gated=False, use_bias=True),
                attention_norm=norm(),
                feed_forward_norm=norm(),
                parallel=c.parallel,
                dropout=c.dropout,
            )

        self.embedding, self.blocks, self.head = decoder.parts(c, block, key)
        self.norm, self.dropout, self.config = norm(), eqx.nn.Dropout(c.dropout), config

    def embed_rows(
        self, rows: Array, positions: Array, *, key: PRNGKeyArray | None = None
    ) -> Array:
        return self.dropout(rows, key=key)


_KEYS = decoder.KEYS | {
    "norm_eps": "layer_norm_eps",
    "parallel": "use_parallel_residual",
    "attention_bias": "attention_bias",
    "dropout": "hidden_dropout",
}
_DEFAULTS = {
    "vocab_size": 50432,
    "hidden_size": 6144,
    "num_hidden_layers": 44,
    "num_attention_heads": 64,
    "intermediate_size": 24576,
    "bos_token_id": 0,
    "eos_token_id": 2,
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> GPTNeoXConfig:
    own_names = {
        "rope_theta": stored.get("rotary_emb_base", 10_000),
        "partial_rotary_factor": stored.get("rotary_pct", 0.25),
    }
    stored = {**_DEFAULTS, **stored, **own_names}
    return GPTNeoXConfig(**decoder.read(stored, "GPTNeoX", _KEYS, partial=True))


def _write(c: GPTNeoXConfig) -> dict[str, Any]:
    own_names = {"rotary_emb_base": c.rotary.theta, "rotary_pct": c.rotary.fraction}
    return decoder.write(c, "gpt_neox", "GPTNeoX", _KEYS) | own_names


def _names(c: GPTNeoXConfig) -> Names:
    block: Names = {
        "attention_norm": "input_layernorm",
        **hf.fused("attention.query_key_value", hf.QKV, interleave=c.num_heads),
        "attention.output": "attention.dense",
        "feed_forward_norm": "post_attention_layernorm",
        "feed_forward.up": "mlp.dense_h_to_4h",
        "feed_forward.down": "mlp.dense_4h_to_h",
    }
    return {
        "embedding": "gpt_neox.embed_in",
        **hf.in_blocks("gpt_neox.layers.{}.", block),
        "norm": "gpt_neox.final_layer_norm",
        "head": "embed_out",
    }


FAMILY = Family(
    model=GPTNeoX,
    model_types=("gpt_neox",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=lambda n: GPTNeoXConfig(
        **decoder.example_sizes(n, grouped=False), rotary=nn.Rotary(fraction=0.5)
    ),
    prefix="gpt_neox.",
    tied={"embed_out.weight": "gpt_neox.embed_in.weight"},
    ignored=r".*\.attention\.((masked_)?bias|rotary_emb\.inv_freq)",
    other_settings=rf"{decoder.OTHER_SETTINGS}|classifier_dropout|\w+_dropout_prob",
    checkpoints={"gpt_neox": "EleutherAI/pythia-70m"},
)
