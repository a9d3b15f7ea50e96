"""MPNet on the Hugging Face hub."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo.models._encoders import bert_format, heads, roberta_format
from zoo.models._encoders.mpnet import MPNet, MPNetConfig
from zoo.models._encoders.roberta import position_rows
from zoo.models._formats import bert_like
from zoo.models._formats.keys import (
    BY_HAND,
    Key,
    Keys,
    other_settings,
    read_keys,
    write_keys,
)
from zoo.models._formats.names import Names

_KEYS: Keys = {
    **bert_like.KEYS,
    **bert_format.DROPOUTS,
    "vocab_size": "vocab_size",
    "layer_norm_eps": Key("norm_eps", 1e-12),
    "max_position_embeddings": BY_HAND,
    "relative_attention_num_buckets": Key(only=(32,)),
}
_IN_BLOCK = {
    **{f"attention.{name}": f"attention.attn.{name[0]}" for name in ("query", "key", "value")},
    "attention.output": "attention.attn.o",
    "attention_norm": "attention.LayerNorm",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> MPNetConfig:
    fields = heads.read_head(stored, "MPNet") | read_keys(stored, _KEYS)
    length = stored.get("max_position_embeddings", 512) - MPNetConfig.pad_id - 1
    return MPNetConfig(**fields, max_length=length, pooler=bert_format.has_pooler(tensors))


def _write(c: MPNetConfig) -> dict[str, Any]:
    stored = heads.write_head(c, "mpnet", "MPNet") | write_keys(c, _KEYS)
    return stored | {"max_position_embeddings": position_rows(c)}


def _names(c: MPNetConfig) -> Names:
    base = "mpnet." if c.num_classes else ""
    bias = {"relative_bias": base + "encoder.relative_attention_bias"}
    return bert_format.names(c, "mpnet.", **_IN_BLOCK) | roberta_format.head_names(c) | bias


FAMILY = dataclasses.replace(
    roberta_format.FAMILY,
    model=MPNet,
    model_types=("mpnet",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=lambda n: MPNetConfig(**heads.example_sizes(n)),
    prefix="mpnet.",
    other_settings=other_settings(_KEYS),
    checkpoints={"mpnet": "sentence-transformers/all-mpnet-base-v2"},
)
