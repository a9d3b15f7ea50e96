"""ResNet on the Hugging Face hub."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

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
from zoo.models._vision.resnet import ResNet, ResNetConfig

_KEYS: Keys = {
    "num_channels": "in_channels",
    "embedding_size": "stem_size",
    "hidden_sizes": "hidden_sizes",
    "depths": "depths",
    "layer_type": "block",
    "downsample_in_first_stage": Key(only=(False,)),
    "downsample_in_bottleneck": Key(only=(False,)),
    "hidden_act": Key(only=("relu",)),
    "stage_names": NO_EFFECT,
    "out_(features|indices)": NO_EFFECT,
}
_CLASSIFIER = "ResNetForImageClassification"


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> ResNetConfig:
    classifier = architecture(stored, _CLASSIFIER, "ResNetModel") == _CLASSIFIER
    return ResNetConfig(**read_keys(stored, _KEYS), **read_labels(stored, classifier))


def _write(config: ResNetConfig) -> dict[str, Any]:
    kind = _CLASSIFIER if config.num_classes else "ResNetModel"
    fixed = {"model_type": "resnet", "architectures": [kind], "hidden_act": "relu"}
    return fixed | write_keys(config, _KEYS) | write_labels(config)


def _names(config: ResNetConfig) -> dict[str, str | StoredWeight]:
    base = "resnet." if config.num_classes else ""
    units = {"stem": "embedder.embedder"}
    for i in range(len(config.depths)):
        for ours, theirs in (("first", "0"), ("rest.layers", "{}")):
            ours, theirs = f"stages.{i}.{ours}", f"encoder.stages.{i}.layers.{theirs}"
            units[f"{ours}.shortcut"] = f"{theirs}.shortcut"
            units |= {f"{ours}.layers.{k}": f"{theirs}.layer.{k}" for k in range(3)}
    parts = {
        "convolution": "convolution",
        "norm": "normalization",
        "norm.mean": "normalization.running_mean",
        "norm.variance": "normalization.running_var",
    }
    return {"head": "classifier.1"} | {
        f"{unit}.{ours}": StoredWeight(name=f"{base}{name}.{theirs}", first=1)
        for unit, name in units.items()
        for ours, theirs in parts.items()
    }


def _batch_counters(names: Sequence[str]) -> dict[str, np.ndarray]:
    """PyTorch expects one beside each norm's statistics."""
    norms = [name.removesuffix("running_mean") for name in names if name.endswith(".running_mean")]
    return {norm + "num_batches_tracked": np.zeros((), np.int64) for norm in norms}


def _example(n: int) -> ResNetConfig:
    return ResNetConfig(num_classes=3, stem_size=2 * n, hidden_sizes=(8 * n,), depths=(3,))


FAMILY = Family(
    model=ResNet,
    model_types=("resnet",),
    read_config=_read,
    write_config=_write,
    names=_names,
    kind="image",
    example=_example,
    prefix="resnet.",
    other_settings=other_settings(_KEYS),
    ignored=r".*num_batches_tracked",
    constants=_batch_counters,
    checkpoints={"resnet": "microsoft/resnet-50"},
)
