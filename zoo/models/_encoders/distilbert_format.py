"""DistilBERT on the Hugging Face hub."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo._base import UsageError
from zoo.models._encoders import bert_format, heads
from zoo.models._encoders.distilbert import DistilBERT, DistilBERTConfig
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    checked,
    other_settings,
    read_keys,
    write_keys,
)
from zoo.models._formats.names import Names, in_blocks

_KEYS: Keys = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_length",
    "dim": "hidden_size",
    "n_layers": "num_layers",
    "n_heads": "num_heads",
    "hidden_dim": "intermediate_size",
    "activation": "activation",
    "dropout": Key("dropout", 0.1),
    "attention_dropout": Key("attention_dropout", 0.1),
    "initializer_range": "init_std",
    "seq_classif_dropout": Key(default=0.2),
    "sinusoidal_pos_embds": NO_EFFECT,  # it only sets initial values
    "qa_dropout": NO_EFFECT,
}
_IN_BLOCK = {
    "attention.query": "attention.q_lin",
    "attention.key": "attention.k_lin",
    "attention.value": "attention.v_lin",
    "attention.output": "attention.out_lin",
    "attention_norm": "sa_layer_norm",
    "feed_forward.up": "ffn.lin1",
    "feed_forward.down": "ffn.lin2",
    "feed_forward_norm": "output_layer_norm",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> DistilBERTConfig:
    stored, head = checked(stored, _KEYS), heads.read_head(stored, "DistilBert")
    dropout = stored["seq_classif_dropout"] if head["classify"] == "sequence" else None
    return DistilBERTConfig(**head, **read_keys(stored, _KEYS), head_dropout=dropout)


def _write(c: DistilBERTConfig) -> dict[str, Any]:
    if c.norm_eps != DistilBERTConfig.norm_eps:
        raise UsageError(f"transformers' DistilBERT has norm_eps=1e-12, not {c.norm_eps}.")
    dropout = {"seq_classif_dropout": c.dropout if c.head_dropout is None else c.head_dropout}
    return heads.write_head(c, "distilbert", "DistilBert") | write_keys(c, _KEYS) | dropout


def _names(c: DistilBERTConfig) -> Names:
    base = "distilbert." if c.num_classes else ""
    blocks = in_blocks(base + "transformer.layer.{}.", _IN_BLOCK)
    return bert_format.names(c, "distilbert.") | blocks | {"pooler": "pre_classifier"}


FAMILY = dataclasses.replace(
    bert_format.FAMILY,
    model=DistilBERT,
    model_types=("distilbert",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=lambda n: DistilBERTConfig(**heads.example_sizes(n)),
    prefix="distilbert.",
    dropped=r"vocab_(transform|layer_norm|projector)\..*",
    other_settings=other_settings(_KEYS),
    checkpoints={"distilbert": "distilbert/distilbert-base-uncased"},
)
