"""What the families share in reading and writing Hugging Face's configs and names."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from zoo._errors import UsageError
from zoo.models._family import StoredWeight

QKV = {"attention.query": 1, "attention.key": 1, "attention.value": 1}


def require(stored: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    """Refuses a setting that we would otherwise only approximate. An absent one is fine."""
    for name, values in allowed.items():
        if (value := stored.get(name)) not in (None, *values):
            raise UsageError(
                f"config.json has {name}={value!r}, which zoo does not implement"
                + (f"; it supports {' or '.join(map(repr, values))}." if values else ".")
            )


def read_keys(stored: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Config fields from a table of field -> key. An absent key keeps the field's default."""
    return {field: stored[key] for field, key in keys.items() if key in stored}


def write_keys(config: Any, keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(config, field) for field, key in keys.items()}


def read_labels(stored: Mapping[str, Any], classifier: bool) -> dict[str, Any]:
    if not classifier:
        return {"num_classes": None}
    names = stored.get("id2label") or {}
    count = len(names) or stored.get("num_labels", 2)
    labels = tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(count))
    return {"num_classes": count, "labels": None if labels == _unnamed(count) else labels}


def write_labels(config: Any) -> dict[str, Any]:
    if config.num_classes is None:
        return {}
    labels = config.labels or _unnamed(config.num_classes)
    return {"id2label": dict(enumerate(labels)), "label2id": {n: i for i, n in enumerate(labels)}}


def _unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{i}" for i in range(count))


def architecture(stored: Mapping[str, Any], *known: str) -> str:
    """Which of `known` a checkpoint is; the first, if it does not say."""
    require(stored, architectures=([], *([name] for name in known)))
    return (stored.get("architectures") or known)[0]


def in_blocks(
    theirs: str, names: Mapping[str, str | StoredWeight], stack: str = "blocks"
) -> dict[str, str | StoredWeight]:
    """Rows of a table for the layers of a stack."""
    return {
        f"{stack}.layers.{path}": theirs + name
        if isinstance(name, str)
        else dataclasses.replace(name, name=theirs + name.name)
        for path, name in names.items()
    }


def fused(name: str, parts: Mapping[str, int], **options: Any) -> dict[str, StoredWeight]:
    """Rows for the layers that one tensor holds, from their paths to their relative sizes."""
    sizes = tuple(parts.values())
    return {
        path: StoredWeight(name=name, parts=sizes, part=i, **options)
        for i, path in enumerate(parts)
    }


def read_local_layers(stored: Mapping[str, Any], otherwise: Sequence[bool]) -> tuple[bool, ...]:
    """For each layer, or as a pattern to repeat: whether its attention has a sliding window."""
    if (kinds := stored.get("layer_types")) is None:
        return tuple(otherwise)
    for kind in kinds:
        require({"layer_types": kind}, layer_types=("sliding_attention", "full_attention"))
    if len(kinds) != stored["num_hidden_layers"]:
        raise UsageError(
            f"config.json has {len(kinds)} layer_types, but {stored['num_hidden_layers']} layers."
        )
    return tuple(kind == "sliding_attention" for kind in kinds)


def write_local_layers(local: Sequence[bool]) -> dict[str, Any]:
    return {"layer_types": ["sliding_attention" if x else "full_attention" for x in local]}
