"""BERT on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._encoders import heads
from zoo.models._encoders.bert import BERT, BERTConfig
from zoo.models._encoders.encoder import TextEncoderConfig
from zoo.models._formats import bert_like
from zoo.models._formats.family import Family, StoredWeight
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    other_settings,
    read_keys,
    write_keys,
)
from zoo.models._formats.names import in_blocks

DROPOUTS: Keys = {
    "hidden_dropout_prob": Key("dropout", 0.1),
    "attention_probs_dropout_prob": Key("attention_dropout", 0.1),
}
KEYS: Keys = {
    **bert_like.KEYS,
    **DROPOUTS,
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_length",
    "type_vocab_size": "num_token_types",
    "classifier_dropout": "head_dropout",
    "position_embedding_type": Key(only=("absolute",)),
    "directionality": NO_EFFECT,
    r"pooler_\w+": NO_EFFECT,
    r"sbert_\w+": NO_EFFECT,
    "sentence_transformers": NO_EFFECT,
}


def has_pooler(tensors: set[str] | None) -> bool:
    return tensors is None or any(name.startswith("pooler.") for name in tensors)


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> BERTConfig:
    fields = heads.read_head(stored, "Bert") | read_keys(stored, KEYS)
    return BERTConfig(**fields, pooler=has_pooler(tensors))


def names(c: TextEncoderConfig, prefix: str, **in_block: str) -> dict[str, str | StoredWeight]:
    """`prefix` starts the encoder's names if it has a head. `in_block` replaces rows of a block."""
    base = prefix if c.num_classes else ""
    block = {
        **bert_like.NAMES,
        **{f"attention.{name}": f"attention.self.{name}" for name in ("query", "key", "value")},
        "attention_norm": "attention.output.LayerNorm",
        "feed_forward_norm": "output.LayerNorm",
    }
    return {
        "embedding": base + "embeddings.word_embeddings",
        "position_embedding": base + "embeddings.position_embeddings.weight",
        "type_embedding": base + "embeddings.token_type_embeddings.weight",
        "norm": base + "embeddings.LayerNorm",
        **in_blocks(base + "encoder.layer.{}.", block | in_block),
        "pooler": base + "pooler.dense",
        "head": "classifier",
    }


FAMILY = Family(
    model=BERT,
    model_types=("bert",),
    read_config=_read,
    write_config=lambda c: heads.write_head(c, "bert", "Bert") | write_keys(c, KEYS),
    names=lambda c: names(c, "bert."),
    kind="encoder",
    example=lambda n: BERTConfig(**heads.example_sizes(n)),
    prefix="bert.",
    renamed={"LayerNorm.gamma": "LayerNorm.weight", "LayerNorm.beta": "LayerNorm.bias"},
    other_settings=other_settings(KEYS),
    ignored=r"embeddings\.position_ids|pooler\..*",  # a pooler, beside a head that reads none
    dropped=r"cls\.(predictions|seq_relationship)\..*",
    checkpoints={"bert": "dslim/bert-base-NER"},
)
