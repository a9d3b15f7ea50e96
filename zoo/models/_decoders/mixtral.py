"""Mixtral: Llama with a mixture of experts in each block."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo._errors import UsageError
from zoo.models import _hugging_face as hf
from zoo.models._config import ACTIVATIONS
from zoo.models._decoders import llama
from zoo.models._decoders import rotary_decoder as decoder
from zoo.models._family import Family
from zoo.nn._language_model import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class MixtralConfig(llama.LlamaConfig):
    """The sizes of a `Mixtral`: those of a `LlamaConfig`, and these.

    Args:
        num_experts: in each block.
        top_k: how many of them each token goes to.
        capacity_factor: as in `zoo.nn.MixtureOfExperts`.
        balancing_weight: `zoo.losses.language_modeling` adds the balancing loss times this.
    """

    num_experts: int = 8
    top_k: int = 2
    capacity_factor: float | None = None
    balancing_weight: float = 0.001


class Mixtral(AbstractLanguageModel):
    """Llama with a mixture of experts in each block.

    Args:
        config: a `MixtralConfig`.
        key: for the initial values.
    """

    def __init__(self, config: MixtralConfig, *, key: PRNGKeyArray):
        if config.feed_forward_bias:
            raise UsageError("Experts have no biases. Leave feed_forward_bias False.")

        def block(_: None, k1: PRNGKeyArray, k2: PRNGKeyArray) -> nn.Block:
            experts = nn.MixtureOfExperts(
                config.hidden_size,
                config.intermediate_size,
                config.num_experts,
                config.top_k,
                ACTIVATIONS[config.activation],
                capacity_factor=config.capacity_factor,
                init_std=config.init_std,
                key=k2,
            )
            return decoder.block(config, llama.attention(config, k1), experts)

        self.embedding, self.blocks, self.head = decoder.parts(config, block, key)
        self.norm, self.config = decoder.norm(config), config


_KEYS = decoder.GROUPED_KEYS | {
    "num_experts": "num_local_experts",
    "top_k": "num_experts_per_tok",
    "balancing_weight": "router_aux_loss_coef",
    "sliding_window": "sliding_window",
}
_DEFAULTS = {**llama.MISTRAL_DEFAULTS, "rope_theta": 1e6, "rms_norm_eps": 1e-5}
_NAMES = decoder.ATTENTION_NAMES | {
    "feed_forward.router": "block_sparse_moe.gate",
    "feed_forward.gate": "block_sparse_moe.experts.{}.w1.weight",
    "feed_forward.down": "block_sparse_moe.experts.{}.w2.weight",
    "feed_forward.up": "block_sparse_moe.experts.{}.w3.weight",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> MixtralConfig:
    hf.require(stored, router_jitter_noise=(0,))
    if "num_experts" in stored:  # which transformers takes for num_local_experts
        stored = {**stored, "num_local_experts": stored["num_experts"]}
    return MixtralConfig(**decoder.read({**_DEFAULTS, **stored}, "Mixtral", _KEYS))


FAMILY = Family(
    model=Mixtral,
    model_types=("mixtral",),
    read_config=_read,
    write_config=lambda c: decoder.write(c, "mixtral", "Mixtral", _KEYS),
    names=lambda c: decoder.names(c, lambda _: _NAMES),
    example=lambda n: MixtralConfig(**decoder.example_sizes(n), num_experts=2 * n),
    other_settings=llama.OTHER_SETTINGS + "|router_jitter_noise|output_router_logits|num_experts",
    checkpoints={"mixtral": "mistralai/Mixtral-8x7B-v0.1"},
    **decoder.FAMILY_OPTIONS,
)
