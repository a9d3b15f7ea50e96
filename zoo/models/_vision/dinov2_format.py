"""DINOv2 on the Hugging Face hub."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from zoo.models._formats import bert_like
from zoo.models._formats.family import Family, StoredWeight
from zoo.models._formats.keys import (
    BY_HAND,
    NO_EFFECT,
    Keys,
    architecture,
    other_settings,
    read_keys,
    read_labels,
    write_keys,
    write_labels,
)
from zoo.models._formats.names import Names, fused
from zoo.models._vision import vit_format
from zoo.models._vision.dinov2 import DINOv2, DINOv2Config

_KEYS: Keys = {
    **{key: row for key, row in vit_format.KEYS.items() if key != "intermediate_size"},
    "layerscale_value": "layer_scale",
    "use_swiglu_ffn": "gated",
    "drop_path_rate": "drop_path",
    "use_mask_token": "mask_token",
    "mlp_ratio": BY_HAND,
    "stage_names": NO_EFFECT,
    "out_(features|indices)": NO_EFFECT,
    "apply_layernorm": NO_EFFECT,
    "reshape_hidden_states": NO_EFFECT,
}
_CLASSIFIER = "Dinov2ForImageClassification"


def _width(dim: int, ratio: float, gated: bool) -> int:
    """Of the feed-forward layers. Gated, they have about as many weights as otherwise."""
    width = int(dim * ratio)
    return (int(width * 2 / 3) + 7) // 8 * 8 if gated else width


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> DINOv2Config:
    classifier = architecture(stored, "Dinov2Model", _CLASSIFIER) == _CLASSIFIER
    c = DINOv2Config(**read_keys(stored, _KEYS), **read_labels(stored, classifier))
    width = _width(c.hidden_size, stored.get("mlp_ratio", 4), c.gated)
    return dataclasses.replace(c, intermediate_size=width)


def _write(c: DINOv2Config) -> dict[str, Any]:
    ratio = round(c.intermediate_size / c.hidden_size * (1.5 if c.gated else 1))
    kind = _CLASSIFIER if c.num_classes else "Dinov2Model"
    fixed = {"model_type": "dinov2", "architectures": [kind], "mlp_ratio": max(ratio, 1)}
    return fixed | write_keys(c, _KEYS) | write_labels(c)


def _names(c: DINOv2Config) -> Names:
    base = "dinov2." if c.num_classes else ""
    block: dict[str, str | StoredWeight] = {
        "attention_norm": "norm1",
        "after_attention.weight": "layer_scale1.lambda1",
        "feed_forward_norm": "norm2",
        "feed_forward.up": "mlp.fc1",
        "feed_forward.down": "mlp.weights_out" if c.gated else "mlp.fc2",
        "after_feed_forward.weight": "layer_scale2.lambda1",
    }
    if c.gated:
        block |= fused("mlp.weights_in", {"feed_forward.gate": 1, "feed_forward.up": 1})
    mask_token = StoredWeight(name=base + "embeddings.mask_token", leading=1)
    return vit_format.names(base, **block) | {"mask_token": mask_token}


def _example(n: int) -> DINOv2Config:
    sizes: dict[str, Any] = bert_like.example_sizes(n) | {"intermediate_size": 8 * n}
    return DINOv2Config(**sizes, image_size=16, patch_size=4, drop_path=0.1)


FAMILY = Family(
    model=DINOv2,
    model_types=("dinov2",),
    read_config=_read,
    write_config=_write,
    names=_names,
    kind="image",
    example=_example,
    prefix="dinov2.",
    other_settings=other_settings(_KEYS),
    checkpoints={"dinov2": "facebook/dinov2-small"},
)
