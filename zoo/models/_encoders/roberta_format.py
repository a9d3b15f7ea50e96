"""RoBERTa on the Hugging Face hub."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo._base import check_count
from zoo.models._encoders import bert_format, heads
from zoo.models._encoders.encoder import TextEncoderConfig, pools
from zoo.models._encoders.roberta import RoBERTa, RoBERTaConfig, position_rows
from zoo.models._formats.keys import (
    Key,
    Keys,
    read_keys,
    write_keys,
)

_KEYS: Keys = {
    **bert_format.KEYS,
    "max_position_embeddings": Key("max_length", 512),
    "type_vocab_size": Key("num_token_types", 2),
    "layer_norm_eps": Key("norm_eps", 1e-12),
    "pad_token_id": Key("pad_id", 1),
}


def read(stored: Mapping[str, Any], tensors: set[str] | None, name: str) -> RoBERTaConfig:
    fields = heads.read_head(stored, name) | read_keys(stored, _KEYS)
    check_count("pad_token_id", fields["pad_id"], 0)
    fields["max_length"] -= fields["pad_id"] + 1
    return RoBERTaConfig(**fields, pooler=bert_format.has_pooler(tensors))


def write(c: RoBERTaConfig, model_type: str, name: str) -> dict[str, Any]:
    stored = heads.write_head(c, model_type, name) | write_keys(c, _KEYS)
    return stored | {"max_position_embeddings": position_rows(c)}


def head_names(c: TextEncoderConfig) -> dict[str, str]:
    return {"pooler": "classifier.dense", "head": "classifier.out_proj"} if pools(c) else {}


FAMILY = dataclasses.replace(
    bert_format.FAMILY,
    model=RoBERTa,
    model_types=("roberta",),
    read_config=lambda stored, tensors: read(stored, tensors, "Roberta"),
    write_config=lambda c: write(c, "roberta", "Roberta"),
    names=lambda c: bert_format.names(c, "roberta.") | head_names(c),
    example=lambda n: RoBERTaConfig(**heads.example_sizes(n)),
    prefix="roberta.",
    dropped=r"lm_head\..*",
    checkpoints={"roberta": "FacebookAI/roberta-base"},
)
