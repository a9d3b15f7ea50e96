"""Qwen3 with experts."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models._config import ACTIVATIONS
from zoo.models._decoders import rotary_decoder as decoder
from zoo.models._family import Family
from zoo.models._layering import Names
from zoo.nn._language_model import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Qwen3MoEConfig(decoder.GroupedConfig):
    """The sizes of a `Qwen3MoE`.

    Args:
        num_experts: in each block that has them.
        top_k: how many of them each token goes to.
        expert_size: the width of each.
        normalise_top_k: whether the chosen experts' shares add up to 1.
        dense_layers: the numbers of the blocks that have one feed-forward layer instead.
        capacity_factor: as in `zoo.nn.MixtureOfExperts`.
        balancing_weight: `zoo.losses.language_modeling` adds the balancing loss times this.
        sliding_window: a token sees only those fewer than this many before it.
        attention_bias: whether the attention's projections have biases.
    """

    num_experts: int = 128
    top_k: int = 8
    expert_size: int = 768
    normalise_top_k: bool = False
    dense_layers: tuple[int, ...] = ()
    capacity_factor: float | None = None
    balancing_weight: float = 0.001
    sliding_window: int | None = None
    attention_bias: bool = False


class Qwen3MoE(AbstractLanguageModel):
    """Qwen3 with a mixture of many narrow experts in its blocks.

    Args:
        config: a `Qwen3MoEConfig`.
        key: for the initial values.
    """

    def __init__(self, config: Qwen3MoEConfig, *, key: PRNGKeyArray):
        c = config

        def experts(key: PRNGKeyArray) -> nn.MixtureOfExperts:
            return nn.MixtureOfExperts(
                c.hidden_size,
                c.expert_size,
                c.num_experts,
                c.top_k,
                ACTIVATIONS[c.activation],
                capacity_factor=c.capacity_factor,
                routing=nn.Routing(normalise=c.normalise_top_k),
                init_std=c.init_std,
                key=key,
            )

        def block(dense: bool, k1: PRNGKeyArray, k2: PRNGKeyArray) -> nn.Block:
            attention = decoder.attention(
                c, k1, window=c.sliding_window, qk_norm_eps=c.norm_eps, use_bias=c.attention_bias
            )
            return decoder.block(
                c, attention, decoder.feed_forward(c, k2) if dense else experts(k2)
            )

        self.embedding, self.blocks, self.head = decoder.parts(c, block, key, _kinds(c))
        self.norm, self.config = decoder.norm(c), config


def _kinds(c: Qwen3MoEConfig) -> list[bool]:
    return [i in c.dense_layers for i in range(c.num_layers)]


_KEYS = decoder.GROUPED_KEYS | {
    "num_experts": "num_experts",
    "top_k": "num_experts_per_tok",
    "expert_size": "moe_intermediate_size",
    "normalise_top_k": "norm_topk_prob",
    "dense_layers": "mlp_only_layers",
    "balancing_weight": "router_aux_loss_coef",
    "sliding_window": "sliding_window",
    "attention_bias": "attention_bias",
}
_DEFAULTS = {
    "vocab_size": 151936,
    "hidden_size": 2048,
    "intermediate_size": 6144,
    "num_hidden_layers": 24,
    "num_key_value_heads": 4,
    "max_position_embeddings": 32768,
    "sliding_window": 4096,
}
_OTHER_SETTINGS = "num_local_experts|decoder_sparse_step|max_window_layers"


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Qwen3MoEConfig:
    stored = {**_DEFAULTS, **stored}
    if "num_local_experts" in stored:  # as transformers 5 calls it
        stored["num_experts"] = stored["num_local_experts"]
    if not stored.get("use_sliding_window"):
        stored["sliding_window"] = None
    listed, step = stored.get("mlp_only_layers") or (), stored.get("decoder_sparse_step", 1)
    layers = range(stored["num_hidden_layers"])
    stored["mlp_only_layers"] = [i for i in layers if i in listed or (i + 1) % step]
    return Qwen3MoEConfig(**decoder.read(stored, "Qwen3Moe", _KEYS))


def _write(c: Qwen3MoEConfig) -> dict[str, Any]:
    sliding = {"use_sliding_window": c.sliding_window is not None}
    return decoder.write(c, "qwen3_moe", "Qwen3Moe", _KEYS) | sliding


def _in_block(dense: bool) -> Names:
    return decoder.ATTENTION_NAMES | (decoder.DENSE_NAMES if dense else decoder.EXPERT_NAMES)


FAMILY = Family(
    model=Qwen3MoE,
    model_types=("qwen3_moe",),
    read_config=_read,
    write_config=_write,
    names=lambda c: decoder.names(c, _in_block, _kinds(c)),
    example=lambda n: Qwen3MoEConfig(
        **decoder.example_sizes(n), num_experts=2 * n, top_k=2, expert_size=2 * n
    ),
    other_settings=f"{decoder.OTHER_SETTINGS}|{_OTHER_SETTINGS}",
    checkpoints={"qwen3_moe": "Qwen/Qwen3-30B-A3B"},
    **decoder.FAMILY_OPTIONS,
)
