"""Whisper on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._encoder_decoders import bart_like
from zoo.models._encoder_decoders.whisper import Whisper, WhisperConfig
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    BY_HAND,
    NO_EFFECT,
    Key,
    Keys,
    other_settings,
)

_KEYS: Keys = {
    **bart_like.KEYS,
    "decoder_attention_heads": Key("num_decoder_heads", 6),
    "decoder_ffn_dim": Key("decoder_intermediate_size", 1536),
    "pad_token_id": Key("pad_id", 50256),
    "eos_token_id": Key("eos_id", 50256),
    "max_target_positions": "max_length",
    "max_source_positions": BY_HAND,
    "num_mel_bins": "num_mels",
    "tie_word_embeddings": "tie_embeddings",
    "scale_embedding": Key(only=(False,)),
    "apply_spec_augment": Key(only=(False,)),
    r"mask_(time|feature)_\w+": NO_EFFECT,
    "median_filter_width": NO_EFFECT,
    "classifier_proj_size": NO_EFFECT,
    "use_weighted_layer_sum": NO_EFFECT,
    "forced_decoder_ids": NO_EFFECT,
}
_NAMES = bart_like.NAMES | {
    "convolutions.0": "model.encoder.conv1",
    "convolutions.1": "model.encoder.conv2",
    "encoder_norm": "model.encoder.layer_norm",
    "embedding": "model.decoder.embed_tokens",
    "decoder_norm": "model.decoder.layer_norm",
    "head": "proj_out",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> WhisperConfig:
    fields = bart_like.read(stored, "Whisper", _KEYS)
    return WhisperConfig(**fields, num_frames=2 * stored.get("max_source_positions", 1500))


def _write(c: WhisperConfig) -> dict[str, Any]:
    return bart_like.write(c, "Whisper", _KEYS) | {"max_source_positions": c.num_frames // 2}


def _example(n: int) -> WhisperConfig:
    sizes = bart_like.example_sizes(n)
    return WhisperConfig(**sizes, max_length=32, start_id=1, num_mels=5, num_frames=12)


FAMILY = Family(
    model=Whisper,
    model_types=("whisper",),
    read_config=_read,
    write_config=_write,
    names=lambda _: _NAMES,
    kind="speech",
    example=_example,
    prefix="model.",
    tied={"proj_out.weight": "model.decoder.embed_tokens.weight"},
    other_settings=other_settings(_KEYS),
    checkpoints={"whisper": "openai/whisper-tiny"},
)
