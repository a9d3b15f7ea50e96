"""BART on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._encoder_decoders import bart_like
from zoo.models._encoder_decoders.bart import BART, BARTConfig
from zoo.models._formats.family import Family, StoredWeight
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    other_settings,
)
from zoo.models._formats.names import Names

_KEYS: Keys = {
    **bart_like.KEYS,
    "dropout": Key("dropout", 0.1),
    "decoder_attention_heads": Key("num_decoder_heads", 16),
    "decoder_ffn_dim": Key("decoder_intermediate_size", 4096),
    "max_position_embeddings": "max_length",
    "scale_embedding": "scale_embedding",
    "tie_word_embeddings": Key(only=(True,)),
    "normalize_before": Key(only=(False,)),
    "add_final_layer_norm": Key(only=(False,)),
    "normalize_embedding": Key(only=(True,)),
    "classif(ier)?_dropout": NO_EFFECT,
    "add_bias_logits": NO_EFFECT,
    "static_position_embeddings": NO_EFFECT,
    "extra_pos_embeddings": NO_EFFECT,
    "force_bos_token_to_be_generated": NO_EFFECT,
}
_NAMES: Names = {
    **bart_like.NAMES,
    "embedding": "model.shared",
    "encoder_input_norm": "model.encoder.layernorm_embedding",
    "decoder_input_norm": "model.decoder.layernorm_embedding",
    "logit_bias": StoredWeight(name="final_logits_bias", leading=1),
}
_COPIES = (
    "model.decoder.embed_tokens.weight",
    "model.encoder.embed_tokens.weight",
    "lm_head.weight",
)


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> BARTConfig:
    return BARTConfig(**bart_like.read(stored, "Bart", _KEYS))


FAMILY = Family(
    model=BART,
    model_types=("bart",),
    read_config=_read,
    write_config=lambda c: bart_like.write(c, "Bart", _KEYS),
    names=lambda _: _NAMES,
    kind="seq2seq",
    example=lambda n: BARTConfig(**bart_like.example_sizes(n), max_length=32),
    prefix="model.",
    tied=dict.fromkeys(_COPIES, "model.shared.weight"),
    ignored=r"(encoder|decoder)\.version",
    optional="final_logits_bias",
    other_settings=other_settings(_KEYS),
    checkpoints={"bart": "facebook/bart-large-cnn"},
)
