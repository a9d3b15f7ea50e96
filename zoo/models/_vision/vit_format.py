"""ViT on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._formats import bert_like
from zoo.models._formats.family import Family, StoredWeight
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    architecture,
    other_settings,
    read_keys,
    read_labels,
    write_keys,
    write_labels,
)
from zoo.models._formats.names import in_blocks
from zoo.models._vision.vit import ViT, ViTConfig

KEYS: Keys = {
    **bert_like.KEYS,
    "image_size": "image_size",
    "patch_size": "patch_size",
    "num_channels": "in_channels",
    "qkv_bias": "qkv_bias",
    "is_causal": Key(only=(False,)),
}
_KEYS: Keys = {**KEYS, "encoder_stride": NO_EFFECT, "pooler_(output_size|act)": NO_EFFECT}
_CLASSIFIER = "ViTForImageClassification"


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> ViTConfig:
    classifier = architecture(stored, _CLASSIFIER, "ViTModel") == _CLASSIFIER
    return ViTConfig(**read_keys(stored, KEYS), **read_labels(stored, classifier))


def _write(config: ViTConfig) -> dict[str, Any]:
    fixed = {
        "model_type": "vit",
        "architectures": [_CLASSIFIER if config.num_classes else "ViTModel"],
    }
    return fixed | write_keys(config, KEYS) | write_labels(config)


def names(base: str, **in_block: str | StoredWeight) -> dict[str, str | StoredWeight]:
    """`base` starts all names but the head's. `in_block` replaces rows of a block."""
    block: dict[str, str | StoredWeight] = {
        **bert_like.NAMES,
        **{
            f"attention.{name}": f"attention.attention.{name}" for name in ("query", "key", "value")
        },
        "attention_norm": "layernorm_before",
        "feed_forward_norm": "layernorm_after",
    }
    return {
        "patches": base + "embeddings.patch_embeddings.projection",
        "class_token": StoredWeight(name=base + "embeddings.cls_token", leading=2),
        "position_embedding": StoredWeight(name=base + "embeddings.position_embeddings", leading=1),
        **in_blocks(base + "encoder.layer.{}.", block | in_block),
        "norm": base + "layernorm",
        "head": "classifier",
    }


FAMILY = Family(
    model=ViT,
    model_types=("vit",),
    read_config=_read,
    write_config=_write,
    names=lambda c: names("vit." if c.num_classes else ""),
    kind="image",
    example=lambda n: ViTConfig(**bert_like.example_sizes(n), image_size=16, patch_size=4),
    prefix="vit.",
    other_settings=other_settings(_KEYS),
    dropped=r"pooler\..*",
    checkpoints={"vit": "google/vit-base-patch16-224"},
)
