"""MPNet."""

import dataclasses
from collections.abc import Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models import _transformer
from zoo.models._config import refuse_fused_attention
from zoo.models._encoders import bert, encoder, roberta
from zoo.models._layering import Names


@dataclasses.dataclass(frozen=True, kw_only=True)
class MPNetConfig(encoder.TextEncoderConfig):
    """The sizes of an `MPNet`. The defaults are the base model's, without dropout.

    Args:
        pooler: whether a model that is no classifier keeps the pooler's weights.
    """

    vocab_size: int = 30527
    norm_eps: float = 1e-5
    pooler: bool = True
    pad_id: ClassVar[int] = 1

    def __post_init__(self) -> None:
        super().__post_init__()
        refuse_fused_attention(self)


class MPNet(roberta.AbstractRoBERTa):
    """RoBERTa without token types, and with a bias by distance that all its layers share.

    Args:
        config: an `MPNetConfig`.
        key: for the initial values.
    """

    relative_bias: nn.RelativeBias

    def __init__(self, config: MPNetConfig, *, key: PRNGKeyArray):
        c, (k1, k2) = config, jax.random.split(key)
        self._build(c, k1, positions=roberta.position_rows(c), types=None, pooler=c.pooler)
        self.relative_bias = nn.RelativeBias(c.num_heads, init_std=c.init_std, key=k2)

    def _block_options(self, time: int) -> dict[str, Any]:
        return {"score_bias": self.relative_bias(jnp.arange(time), jnp.arange(time))}


_KEYS = _transformer.KEYS | {"vocab_size": "vocab_size"}
_DEFAULTS = bert.DEFAULTS | {"layer_norm_eps": 1e-12}
_IN_BLOCK = {
    **{f"attention.{name}": f"attention.attn.{name[0]}" for name in ("query", "key", "value")},
    "attention.output": "attention.attn.o",
    "attention_norm": "attention.LayerNorm",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> MPNetConfig:
    hf.require(stored, relative_attention_num_buckets=(32,))
    fields = encoder.read_head(stored, "MPNet") | hf.read_keys({**_DEFAULTS, **stored}, _KEYS)
    length = stored.get("max_position_embeddings", 512) - MPNetConfig.pad_id - 1
    return MPNetConfig(**fields, max_length=length, pooler=bert.has_pooler(tensors))


def _write(c: MPNetConfig) -> dict[str, Any]:
    stored = encoder.write_head(c, "mpnet", "MPNet") | hf.write_keys(c, _KEYS)
    return stored | {"max_position_embeddings": roberta.position_rows(c)}


def _names(c: MPNetConfig) -> Names:
    base = "mpnet." if c.num_classes else ""
    bias = {"relative_bias": base + "encoder.relative_attention_bias"}
    return bert.names(c, "mpnet.", **_IN_BLOCK) | roberta.head_names(c) | bias


FAMILY = dataclasses.replace(
    roberta.FAMILY,
    model=MPNet,
    model_types=("mpnet",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=lambda n: MPNetConfig(**encoder.example_sizes(n)),
    prefix="mpnet.",
    other_settings="relative_attention_num_buckets",
    checkpoints={"mpnet": "sentence-transformers/all-mpnet-base-v2"},
)
