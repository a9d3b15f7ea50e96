"""ModernBERT on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo import nn
from zoo.models._encoders import heads
from zoo.models._encoders.modernbert import ModernBERT, ModernBERTConfig, layer_kinds
from zoo.models._formats import rope
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    BY_HAND,
    NO_EFFECT,
    Key,
    Keys,
    checked,
    other_settings,
    read_keys,
    read_local_layers,
    write_keys,
    write_local_layers,
)
from zoo.models._formats.names import QKV, Names, fused, names_in_stacks
from zoo.models._layering import repeated

_KEYS: Keys = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": Key("max_length", 8192),
    "hidden_size": "hidden_size",
    "num_hidden_layers": Key("num_layers", 22),
    "num_attention_heads": "num_heads",
    "intermediate_size": "intermediate_size",
    "hidden_activation": "activation",
    "norm_eps": "norm_eps",
    "initializer_range": "init_std",
    "embedding_dropout": "dropout",
    "attention_dropout": "attention_dropout",
    "mlp_dropout": "feed_forward_dropout",
    "classifier_dropout": "head_dropout",
    "norm_bias": "norm_bias",
    "attention_bias": "attention_bias",
    "mlp_bias": "feed_forward_bias",
    "classifier_bias": "pooler_bias",
    "classifier_activation": "pooler_activation",
    "classifier_pooling": "pooling",
    "pad_token_id": Key("pad_id", 50283),
    "local_attention": BY_HAND,
    "layer_types": BY_HAND,
    "global_attn_every_n_layers": BY_HAND,
    "global_rope_theta": BY_HAND,
    "local_rope_theta": BY_HAND,
    "rope_parameters": BY_HAND,
    "rope_scaling": BY_HAND,
    "decoder_bias": NO_EFFECT,
    "deterministic_flash_attn": NO_EFFECT,
    r"sparse_pred\w+": NO_EFFECT,
    "initializer_cutoff_factor": NO_EFFECT,
    "layer_norm_eps": NO_EFFECT,
    "position_embedding_type": NO_EFFECT,
    "reference_compile": NO_EFFECT,
    r"repad_\w+": NO_EFFECT,
}
_IN_BLOCK: Names = {
    "attention_norm": "attn_norm",
    **fused("attn.Wqkv", QKV),
    "attention.output": "attn.Wo",
    "feed_forward_norm": "mlp_norm",
    **fused("mlp.Wi", {"feed_forward.gate": 1, "feed_forward.up": 1}),
    "feed_forward.down": "mlp.Wo",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> ModernBERTConfig:
    stored = checked(stored, _KEYS)

    def rotary(layer_type: str, theta: float) -> nn.Rotary:
        settings = rope.settings_by_layer(stored, layer_type, theta)
        return rope.read(
            settings | (stored.get("rope_scaling") or {}), stored["max_position_embeddings"]
        )

    theta = stored.get("global_rope_theta", 160_000)
    pattern = [False] + [True] * (stored.get("global_attn_every_n_layers", 3) - 1)
    return ModernBERTConfig(
        **heads.read_head(stored, "ModernBert"),
        **read_keys(stored, _KEYS),
        reach=stored.get("local_attention", 128) // 2,
        local_layers=read_local_layers(stored, pattern),
        rotary=rotary("full_attention", theta),
        local_rotary=rotary("sliding_attention", stored.get("local_rope_theta", 10_000) or theta),
    )


def _write(c: ModernBERTConfig) -> dict[str, Any]:
    local = repeated(c.local_layers, c.num_layers)
    return {
        **heads.write_head(c, "modernbert", "ModernBert"),
        **write_keys(c, _KEYS),
        **write_local_layers(local),
        **rope.write_by_layer(everywhere=c.rotary, local=c.local_rotary),
        "classifier_dropout": c.dropout if c.head_dropout is None else c.head_dropout,
        "local_attention": 2 * c.reach,
        # transformers 4 reads these instead.
        "global_attn_every_n_layers": [*local[1:], False].index(False) + 1,
        "global_rope_theta": c.rotary.theta,
        "local_rope_theta": c.local_rotary.theta,
    }


def _names(c: ModernBERTConfig) -> Names:
    base = "model." if c.num_classes else ""
    return {
        "embedding": base + "embeddings.tok_embeddings",
        "embedding_norm": base + "embeddings.norm",
        **names_in_stacks(layer_kinds(c), base + "layers.{}.", lambda _: _IN_BLOCK),
        "norm": base + "final_norm",
        "pooler": "head.dense",
        "pooler_norm": "head.norm",
        "head": "classifier",
    }


def _example(n: int) -> ModernBERTConfig:
    sizes: dict[str, Any] = heads.example_sizes(n) | {
        "num_layers": 1 + n,
        "local_layers": (False,) + (True,) * n,
    }
    return ModernBERTConfig(**sizes, reach=2, pooling="mean")


FAMILY = Family(
    model=ModernBERT,
    model_types=("modernbert",),
    read_config=_read,
    write_config=_write,
    names=_names,
    kind="encoder",
    example=_example,
    prefix="model.",
    dropped=r"(head|decoder)\..*",
    other_settings=other_settings(_KEYS),
    checkpoints={"modernbert": "answerdotai/ModernBERT-base"},
)
