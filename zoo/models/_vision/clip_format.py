"""CLIP on the Hugging Face hub."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    BY_HAND,
    NO_EFFECT,
    Keys,
    architecture,
    other_settings,
    read_keys,
    require,
    write_keys,
)
from zoo.models._formats.names import in_blocks
from zoo.models._vision.clip import CLIP, CLIPConfig, CLIPTower

_KEYS: Keys = {
    "(text|vision)_config(_dict)?": BY_HAND,
    "projection_dim": "projection_size",
    "logit_scale_init_value": NO_EFFECT,
    "initializer_factor": NO_EFFECT,
}
_TOWER_KEYS: Keys = {
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "intermediate_size": "intermediate_size",
    "hidden_act": "activation",
    "layer_norm_eps": "norm_eps",
}
_TEXT_KEYS: Keys = {
    "vocab_size": "vocab_size",
    "max_position_embeddings": "max_length",
    "eos_token_id": "eos_id",
    "attention_dropout": "attention_dropout",
}
_VISION_KEYS: Keys = {
    "image_size": "image_size",
    "patch_size": "patch_size",
    "num_channels": "in_channels",
    "attention_dropout": "attention_dropout",
}
_IN_BLOCK = {
    "attention_norm": "layer_norm1",
    **{f"attention.{name}": f"self_attn.{name[0]}_proj" for name in ("query", "key", "value")},
    "attention.output": "self_attn.out_proj",
    "feed_forward_norm": "layer_norm2",
    "feed_forward.up": "mlp.fc1",
    "feed_forward.down": "mlp.fc2",
}
_NAMES = {
    "patches": "vision_model.embeddings.patch_embedding",
    "class_token": "vision_model.embeddings.class_embedding",
    "image_positions": "vision_model.embeddings.position_embedding.weight",
    "patch_norm": "vision_model.pre_layrnorm",  # so it is spelled
    **in_blocks("vision_model.encoder.layers.{}.", _IN_BLOCK, "image_blocks"),
    "image_norm": "vision_model.post_layernorm",
    "image_projection": "visual_projection",
    "embedding": "text_model.embeddings.token_embedding",
    "text_positions": "text_model.embeddings.position_embedding.weight",
    **in_blocks("text_model.encoder.layers.{}.", _IN_BLOCK, "text_blocks"),
    "text_norm": "text_model.final_layer_norm",
    "text_projection": "text_projection",
    "logit_scale": "logit_scale",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> CLIPConfig:
    architecture(stored, "CLIPModel")

    def section(name: str) -> Mapping[str, Any]:
        older = stored.get(f"{name}_config_dict")  # which takes the whole other's place
        return (stored.get(f"{name}_config") or {}) if older is None else older

    text, vision = section("text"), section("vision")
    require(vision, attention_dropout=(text.get("attention_dropout", 0),))
    return CLIPConfig(
        **read_keys(vision, _VISION_KEYS) | read_keys(text, _TEXT_KEYS),
        text=CLIPTower(**read_keys(text, _TOWER_KEYS)),
        vision=dataclasses.replace(CLIPConfig().vision, **read_keys(vision, _TOWER_KEYS)),
        **read_keys(stored, _KEYS),
    )


def _write(c: CLIPConfig) -> dict[str, Any]:
    return {
        "model_type": "clip",
        "architectures": ["CLIPModel"],
        **write_keys(c, _KEYS),
        "text_config": write_keys(c.text, _TOWER_KEYS) | write_keys(c, _TEXT_KEYS),
        "vision_config": write_keys(c.vision, _TOWER_KEYS) | write_keys(c, _VISION_KEYS),
    }


def _example(n: int) -> CLIPConfig:
    tower = CLIPTower(hidden_size=4 * n, num_layers=n, num_heads=n, intermediate_size=8 * n)
    sizes: dict[str, Any] = {"vocab_size": 53, "max_length": 32, "image_size": 8, "patch_size": 2}
    return CLIPConfig(text=tower, vision=tower, projection_size=5, eos_id=2, **sizes)


FAMILY = Family(
    model=CLIP,
    model_types=("clip",),
    read_config=_read,
    write_config=_write,
    names=lambda _: _NAMES,
    kind="image-text",
    example=_example,
    ignored=r".*\.position_ids",
    other_settings=other_settings(_KEYS),
    checkpoints={"clip": "openai/clip-vit-base-patch32"},
)
