"""ConvNeXt on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._formats.family import Family, StoredWeight
from zoo.models._formats.keys import (
    BY_HAND,
    NO_EFFECT,
    Keys,
    architecture,
    other_settings,
    read_keys,
    read_labels,
    require,
    write_keys,
    write_labels,
)
from zoo.models._formats.names import Names, in_blocks
from zoo.models._vision.convnext import ConvNeXt, ConvNeXtConfig

_KEYS: Keys = {
    "num_channels": "in_channels",
    "patch_size": "patch_size",
    "hidden_sizes": "hidden_sizes",
    "depths": "depths",
    "hidden_act": "activation",
    "layer_norm_eps": "norm_eps",
    "layer_scale_init_value": "layer_scale",
    "drop_path_rate": "drop_path",
    "initializer_range": "init_std",
    "num_stages": BY_HAND,
    "stage_names": NO_EFFECT,
    "out_(features|indices)": NO_EFFECT,
    "image_size": NO_EFFECT,
}
_CLASSIFIER = "ConvNextForImageClassification"
_IN_BLOCK = {
    "depthwise": "dwconv",
    "norm": "layernorm",
    "feed_forward.up": "pwconv1",
    "feed_forward.down": "pwconv2",
    "scale.weight": "layer_scale_parameter",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> ConvNeXtConfig:
    classifier = architecture(stored, _CLASSIFIER, "ConvNextModel") == _CLASSIFIER
    config = ConvNeXtConfig(**read_keys(stored, _KEYS), **read_labels(stored, classifier))
    require(stored, num_stages=(len(config.depths),))
    return config


def _write(c: ConvNeXtConfig) -> dict[str, Any]:
    kind = _CLASSIFIER if c.num_classes else "ConvNextModel"
    fixed = {"model_type": "convnext", "architectures": [kind], "num_stages": len(c.depths)}
    return fixed | write_keys(c, _KEYS) | write_labels(c)


def _names(c: ConvNeXtConfig) -> Names:
    base = "convnext." if c.num_classes else ""
    names: dict[str, str | StoredWeight] = {
        "stem": base + "embeddings.patch_embeddings",
        "stem_norm": base + "embeddings.layernorm",
        "norm": base + "layernorm",
        "head": "classifier",
    }
    for i in range(len(c.depths)):
        theirs = f"{base}encoder.stages.{i}."
        names[f"stages.{i}.norm"] = theirs + "downsampling_layer.0"
        names[f"stages.{i}.downsample"] = theirs + "downsampling_layer.1"
        names |= in_blocks(theirs + "layers.{}.", _IN_BLOCK, f"stages.{i}.branches")
    return names


FAMILY = Family(
    model=ConvNeXt,
    model_types=("convnext",),
    read_config=_read,
    write_config=_write,
    names=_names,
    kind="image",
    example=lambda n: ConvNeXtConfig(
        num_classes=3, hidden_sizes=(2 * n, 8 * n), depths=(n, n), drop_path=0.2
    ),
    prefix="convnext.",
    other_settings=other_settings(_KEYS),
    checkpoints={"convnext": "facebook/convnext-tiny-224"},
)
