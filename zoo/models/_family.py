"""What a family tells the loader about its Hugging Face form."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jaxtyping import Array

from zoo._errors import UsageError, check_count


def exact_gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": exact_gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "relu": jax.nn.relu,
    "silu": jax.nn.silu,
    "swish": jax.nn.silu,
}


def check_config(config: Any) -> None:
    """Checks the fields that configs have in common, and makes lists hashable."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if isinstance(value, list):
            object.__setattr__(config, field.name, tuple(value))
        if field.type in (int, int | None) and value is not None and not field.name.endswith("_id"):
            check_count(field.name, value)
    if (activation := getattr(config, "activation", "relu")) not in ACTIVATIONS:
        raise UsageError(f"The activation {activation!r} is not one of {', '.join(ACTIVATIONS)}.")
    if (labels := getattr(config, "labels", None)) and len(labels) != config.num_classes:
        raise UsageError(f"There are {len(labels)} labels, but num_classes={config.num_classes}.")


@dataclasses.dataclass(frozen=True)
class Tensor:
    """Where a weight lies in a checkpoint.

    In `name`, each `{}` stands for one of the weight's leading axes, such as a stack's layers,
    numbered from `first`. The stored tensor may be `transposed`, have `leading` dimensions of
    size 1, or fuse several weights along their first dimension: `part` is (which, of how many).
    """

    name: str
    transposed: bool = False
    part: tuple[int, int] = (0, 1)
    leading: int = 0
    first: int = 0


@dataclasses.dataclass(frozen=True)
class Family:
    """`names(config)` maps the path of a weight, or of a layer, to its name in a checkpoint.

    The one table drives import and export. Checkpoints may have or lack `prefix`. Tensors that
    match `ignored` are constants, not weights. `tied` names a tensor that a model with tied
    embeddings may repeat, and `dropped` matches the weights of a head that we do not have.
    """

    model: type
    model_types: tuple[str, ...]
    read_config: Callable[[Mapping[str, Any], set[str] | None], Any]
    write_config: Callable[[Any], dict[str, Any]]
    names: Callable[[Any], Mapping[str, str | Tensor]]
    prefix: str
    ignored: str = "(?!)"
    dropped: str = "(?!)"
    tied: str | None = None


def require(stored: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    """Refuses a setting that we would otherwise only approximate. An absent one is fine."""
    for name, values in allowed.items():
        if (value := stored.get(name)) not in (None, *values):
            raise UsageError(
                f"config.json has {name}={value!r}, which zoo does not implement"
                + (f"; it supports {' or '.join(map(repr, values))}." if values else ".")
            )


def read_keys(stored: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    """Config fields from a table of field -> key. Our defaults are those of transformers."""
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


def in_blocks(theirs: str, names: Mapping[str, str | Tensor]) -> dict[str, str | Tensor]:
    """Rows of a table for the layers of the stack `blocks`."""
    return {
        f"blocks.layers.{path}": theirs + name
        if isinstance(name, str)
        else dataclasses.replace(name, name=theirs + name.name)
        for path, name in names.items()
    }
