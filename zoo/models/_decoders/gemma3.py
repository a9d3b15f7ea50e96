"""The text model of Gemma 3."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models import _rope
from zoo.models._decoders import gemma2
from zoo.models._decoders import rotary_decoder as decoder


@dataclasses.dataclass(frozen=True, kw_only=True)
class Gemma3Config(gemma2.Gemma2Config):
    """The sizes of a `Gemma3`: those of a `Gemma2Config`, by default without caps, and this.

    Args:
        local_rotary: takes the place of `rotary` in the local layers.
    """

    rotary: nn.Rotary = dataclasses.field(default_factory=lambda: nn.Rotary(1e6))
    local_rotary: nn.Rotary = dataclasses.field(default_factory=nn.Rotary)
    local_layers: tuple[bool, ...] = (True, True, True, True, True, False)
    score_cap: float | None = None
    logit_cap: float | None = None


class Gemma3(gemma2.AbstractGemma):
    """Gemma 2 with norms on queries and keys, and other rotations in its local layers.

    Args:
        config: a `Gemma3Config`.
        key: for the initial values.
    """

    def __init__(self, config: Gemma3Config, *, key: PRNGKeyArray):
        super().__init__(config, key=key)

    @staticmethod
    def _attention_options(config: Gemma3Config, local: bool, norm: Any) -> dict[str, Any]:
        return {"qk_norm": norm, "rotary": config.local_rotary if local else config.rotary}


_DEFAULTS = gemma2.DEFAULTS | {"vocab_size": 262208, "max_position_embeddings": 131072}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Gemma3Config:
    stored = {**_DEFAULTS, **stored}
    hf.architecture(stored, "Gemma3ForCausalLM")
    hf.require(stored, use_bidirectional_attention=(False,), is_causal=(True,))
    hf.require(stored, attn_logit_softcapping=())  # transformers reads it, and does not apply it
    everywhere = _rope.settings_by_layer(stored, "full_attention", stored.get("rope_theta", 1e6))
    local = _rope.settings_by_layer(
        stored, "sliding_attention", stored.get("rope_local_base_freq", 1e4)
    )
    pattern = [True] * (stored.get("sliding_window_pattern", 6) - 1) + [False]
    length = stored["max_position_embeddings"]
    return Gemma3Config(
        **hf.read_keys(stored, gemma2.KEYS),
        rotary=_rope.read(everywhere | (stored.get("rope_scaling") or {}), length),
        local_rotary=_rope.read(local, length),
        local_layers=hf.read_local_layers(stored, pattern),
    )


def _write(c: Gemma3Config) -> dict[str, Any]:
    return {
        **decoder.write(c, "gemma3_text", "Gemma3", gemma2.KEYS),
        **hf.write_local_layers(gemma2.kinds(c)),
        **_rope.write_by_layer(everywhere=c.rotary, local=c.local_rotary),
        "rope_local_base_freq": c.local_rotary.theta,
    }


def _example(n: int) -> Gemma3Config:
    sizes: dict[str, Any] = decoder.example_sizes(n) | {"num_layers": 2 * n}
    return Gemma3Config(**sizes, sliding_window=3, local_layers=(True, False), query_scalar=8)


FAMILY = dataclasses.replace(
    gemma2.FAMILY,
    model=Gemma3,
    model_types=("gemma3_text",),
    read_config=_read,
    write_config=_write,
    example=_example,
    checkpoints={"gemma3_text": "google/gemma-3-1b-pt"},
)
