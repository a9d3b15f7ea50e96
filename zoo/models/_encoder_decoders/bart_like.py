"""What BART and Whisper share on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._encoder_decoders.bart_blocks import BlocksConfig
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    architecture,
    read_keys,
    write_keys,
)
from zoo.models._formats.names import in_blocks

KEYS: Keys = {
    "is_causal": Key(only=(True,)),
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "encoder_layers": "num_layers",
    "decoder_layers": "num_decoder_layers",
    "encoder_attention_heads": "num_heads",
    "decoder_attention_heads": "num_decoder_heads",
    "encoder_ffn_dim": "intermediate_size",
    "decoder_ffn_dim": "decoder_intermediate_size",
    "activation_function": "activation",
    "dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "activation_dropout": "feed_forward_dropout",
    "init_std": "init_std",
    "decoder_start_token_id": "start_id",
    "eos_token_id": "eos_id",
    "pad_token_id": "pad_id",
    "encoder_layerdrop": Key(only=(0,)),
    "decoder_layerdrop": Key(only=(0,)),
    "num_hidden_layers": NO_EFFECT,
}


def read(stored: Mapping[str, Any], name: str, keys: Keys) -> dict[str, Any]:
    architecture(stored, f"{name}ForConditionalGeneration", f"{name}Model")
    return read_keys(stored, keys)


def write(c: BlocksConfig, name: str, keys: Keys) -> dict[str, Any]:
    return {
        "model_type": name.lower(),
        "architectures": [f"{name}ForConditionalGeneration"],
        **write_keys(c, keys),
        "decoder_attention_heads": c.num_decoder_heads or c.num_heads,
        "decoder_ffn_dim": c.decoder_intermediate_size or c.intermediate_size,
    }


def _attention_names(ours: str, theirs: str) -> dict[str, str]:
    names = {f"{ours}.{part}": f"{theirs}.{part[0]}_proj" for part in ("query", "key", "value")}
    return names | {f"{ours}.output": f"{theirs}.out_proj", f"{ours}_norm": f"{theirs}_layer_norm"}


_IN_BLOCK = {
    **_attention_names("attention", "self_attn"),
    **_attention_names("cross_attention", "encoder_attn"),
    "feed_forward.up": "fc1",
    "feed_forward.down": "fc2",
    "feed_forward_norm": "final_layer_norm",
}
NAMES = {
    "encoder_positions": "model.encoder.embed_positions.weight",
    "decoder_positions": "model.decoder.embed_positions.weight",
    **in_blocks("model.encoder.layers.{}.", _IN_BLOCK, "encoder"),
    **in_blocks("model.decoder.layers.{}.", _IN_BLOCK, "decoder"),
}


def example_sizes(n: int) -> dict[str, Any]:
    widths = {"vocab_size": 53, "hidden_size": 4 * n, "intermediate_size": 6 * n, "dropout": 0.1}
    return widths | {"num_layers": n, "num_decoder_layers": n, "num_heads": n}
