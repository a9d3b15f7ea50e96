"""Rotary embeddings in config.json.

transformers 4 has `rope_theta` and `rope_scaling`; 5 has `rope_parameters`, and reads both.
"""

import math
from collections.abc import Mapping
from typing import Any

from zoo import nn
from zoo._base import UsageError
from zoo.models._formats.keys import BY_HAND, require
from zoo.nn import yarn_scale

KEYS = {
    "rope_parameters": BY_HAND,
    "rope_scaling": BY_HAND,
    "rope_interleaved": BY_HAND,
    "partial_rotary_factor": BY_HAND,
    r"original_max_\w+": BY_HAND,
}
_ORIGINAL = "original_max_position_embeddings"


def settings_in(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Of a model whose layers all rotate alike."""
    names = ("rope_theta", "partial_rotary_factor")
    rope = {name: stored[name] for name in names if stored.get(name) is not None}
    rope |= stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    rope[_ORIGINAL] = stored.get(_ORIGINAL) or rope.get(_ORIGINAL)
    require(stored, rope_interleaved=(False,))
    require(rope, full_attention=())
    return rope


def settings_by_layer(stored: Mapping[str, Any], layer_type: str, theta: float) -> dict[str, Any]:
    """Of a model with local and global layers, without its `rope_scaling`."""
    by_type = stored.get("rope_parameters") or {}
    if others := by_type.keys() - {"full_attention", "sliding_attention"}:
        raise UsageError(
            f"config.json has {min(others)} in rope_parameters, where this model type has the "
            "settings of full_attention and sliding_attention."
        )
    # By layer, transformers does not look at `truncate`.
    return {"rope_theta": theta} | (by_type.get(layer_type) or {}) | {"truncate": True}


def kind_of(rope: Mapping[str, Any]) -> Any:
    return rope.get("rope_type", rope.get("type")) or "default"


def read(rope: Mapping[str, Any], max_length: int, *, partial: bool = False) -> nn.Rotary:
    """`partial` is whether the model type can rotate only a part of each head."""
    kind = kind_of(rope)
    kinds = ("default", "linear", "llama3", "yarn", "proportional", "longrope")
    require({"rope_type": kind}, rope_type=kinds)
    if not partial and kind != "proportional":
        require(rope, partial_rotary_factor=(1,))
    theta, original = float(rope.get("rope_theta", 10_000)), rope.get(_ORIGINAL) or max_length
    fraction = float(rope.get("partial_rotary_factor", 1))
    if kind == "default":
        return nn.Rotary(theta, fraction=fraction)
    if kind == "proportional":
        return nn.Rotary(theta, rope.get("factor", 1.0), scaling=kind, fraction=fraction)
    if kind == "longrope":
        stretch = max(rope.get("factor") or max_length / original, 1)
        usual = math.sqrt(1 + math.log(stretch) / math.log(original))
        return nn.Rotary(
            theta,
            original_length=original,
            scaling=kind,
            amplitude=usual if rope.get("attention_factor") is None else rope["attention_factor"],
            fraction=fraction,
            short_factors=rope["short_factor"],
            long_factors=rope["long_factor"],
        )
    if "factor" not in rope or (rope["factor"] is None and kind != "yarn"):
        raise UsageError(f"config.json has rope_type={kind!r}, but not its factor.")
    factor = rope["factor"] or max_length / original
    if kind == "linear":
        return nn.Rotary(theta, factor, scaling="linear", fraction=fraction)
    if kind == "llama3":
        low, high = rope.get("low_freq_factor", 1.0), rope.get("high_freq_factor", 4.0)
        return nn.Rotary(theta, factor, low, high, original, fraction=fraction)
    amplitude = yarn_scale(factor)
    if rope.get("attention_factor") is not None:
        amplitude = rope["attention_factor"]
    elif rope.get("mscale") and rope.get("mscale_all_dim"):
        amplitude = yarn_scale(factor, rope["mscale"]) / yarn_scale(factor, rope["mscale_all_dim"])
    low, high = rope.get("beta_slow") or 1.0, rope.get("beta_fast") or 32.0
    return nn.Rotary(
        theta,
        factor,
        low,
        high,
        original,
        scaling="yarn",
        amplitude=amplitude,
        fraction=fraction,
        truncate=bool(rope.get("truncate", True)),
    )


def write_scaling(rotary: nn.Rotary) -> dict[str, Any] | None:
    if rotary.scaling == "longrope":
        return {
            "rope_type": "longrope",
            "short_factor": list(rotary.short_factors),
            "long_factor": list(rotary.long_factors),
            "attention_factor": rotary.amplitude,
            _ORIGINAL: rotary.original_length,
        }
    if rotary.amplitude != 1 and rotary.scaling != "yarn":
        raise UsageError(f"transformers has a rotary amplitude only with YaRN, not {rotary}.")
    if rotary.factor == rotary.amplitude == 1 and rotary.scaling != "proportional":
        return None
    scaling: dict[str, Any] = {"rope_type": rotary.scaling, "factor": float(rotary.factor)}
    if rotary.scaling in ("linear", "proportional"):
        return scaling
    low, high = float(rotary.low_freq_factor), float(rotary.high_freq_factor)
    scaling[_ORIGINAL] = rotary.original_length
    if rotary.scaling == "llama3":
        return scaling | {"low_freq_factor": low, "high_freq_factor": high}
    scaling |= {} if rotary.truncate else {"truncate": False}
    return scaling | {"beta_slow": low, "beta_fast": high, "attention_factor": rotary.amplitude}


def write(rotary: nn.Rotary) -> dict[str, Any]:
    stored = {"rope_theta": rotary.theta, "rope_scaling": write_scaling(rotary)}
    return stored if rotary.fraction == 1 else stored | {"partial_rotary_factor": rotary.fraction}


def write_by_layer(*, everywhere: nn.Rotary, local: nn.Rotary) -> dict[str, Any]:
    def parameters(rotary: nn.Rotary) -> dict[str, Any]:
        if not rotary.truncate:
            raise UsageError(
                f"For this model type, transformers always truncates, unlike {rotary}."
            )
        flat = write(rotary)
        return {"rope_type": "default"} | (flat.pop("rope_scaling") or {}) | flat

    by_type = {"full_attention": parameters(everywhere), "sliding_attention": parameters(local)}
    return {"rope_parameters": by_type}
