"""What the models' configs have in common."""

import dataclasses
import typing
from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array

from zoo._base import UsageError, check_count, check_number
from zoo._kernels import FUSED, Implementation, Remat, check_implementation


def exact_gelu(x: Array) -> Array:
    return jax.nn.gelu(x, approximate=False)


def quick_gelu(x: Array) -> Array:
    return x * jax.nn.sigmoid(1.702 * x)


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "gelu": exact_gelu,
    "gelu_new": jax.nn.gelu,
    "gelu_pytorch_tanh": jax.nn.gelu,
    "gelu_fast": jax.nn.gelu,
    "quick_gelu": quick_gelu,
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
        if value is None and type(None) in typing.get_args(field.type):
            continue
        if field.name.endswith("_id") and field.type is int:
            check_count(field.name, value, 0)
        elif field.name.endswith("_id"):
            _check_token_ids(field.name, value)
        elif field.type in (int, int | None):
            check_count(field.name, value, field.metadata.get("least", 1))
        elif field.type in (float, float | None):
            check_number(field.name, value)
            if field.name.endswith("_eps") and value < 0:
                raise UsageError(f"{field.name} must not be negative, but is {value}.")
        elif field.type == tuple[int, ...]:
            for each in value:
                check_count(f"Each of {field.name}", each, 0)
        elif field.type in (bool, bool | None) and isinstance(value, str | list | dict):
            raise UsageError(f"{field.name} must be true or false, but is {value!r}.")
        if field.name.endswith("activation") and value not in list(ACTIVATIONS):
            raise UsageError(f"The activation {value!r} is not one of {', '.join(ACTIVATIONS)}.")
    check_implementation(getattr(config, "implementation", None))
    if (labels := getattr(config, "labels", None)) and len(labels) != config.num_classes:
        raise UsageError(f"There are {len(labels)} labels, but num_classes={config.num_classes}.")


def _check_token_ids(name: str, value: Any) -> None:
    ids = value if isinstance(value, list | tuple) else [value]
    if value is not None and not all(hasattr(x, "__index__") and abs(x) < 2**31 for x in ids):
        raise UsageError(
            f"{name} must be a token's number, or several, but is {value!r}. In a checkpoint, it "
            "comes from generation_config.json or config.json."
        )


@dataclasses.dataclass(frozen=True, kw_only=True)
class TransformerConfig:
    """What every transformer's config has.

    Args:
        remat: what the backward pass computes again, to save memory, as in `zoo.nn.Stack`.
        sequence_parallel: whether `tensor` splits norms and residuals along the sequence.
        attention_dropout: of the attention probabilities.
        implementation: of attention, as in `zoo.nn.Attention`.
        extras: as JSON, what a checkpoint says beyond the model, such as how to generate. It is
            kept for export.
        origin: the name and revision of the checkpoint that the weights were read from.
    """

    remat: Remat = False
    sequence_parallel: bool = False
    attention_dropout: float = 0.0
    implementation: Implementation = None
    extras: str | None = dataclasses.field(default=None, repr=False)
    origin: tuple[str, str | None] | None = dataclasses.field(
        default=None, repr=False, compare=False
    )

    def __post_init__(self) -> None:
        check_config(self)


def refuse_fused_attention(config: Any) -> None:
    """For a model that adds a bias to its attention scores."""
    if config.implementation in FUSED:
        raise UsageError(
            f'implementation="{config.implementation}" cannot add the bias on scores that a '
            f"{type(config).__name__} describes. Leave it out."
        )


def layer_options(config: Any) -> dict[str, Any]:
    """What a config says of all its layers, and changes no mathematics."""
    return {"init_std": config.init_std, "split_bias": config.split_bias}


def attention_options(config: Any) -> dict[str, Any]:
    kernel = {"dropout": config.attention_dropout, "implementation": config.implementation}
    return layer_options(config) | kernel
