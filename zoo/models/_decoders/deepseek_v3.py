"""DeepSeek-V3."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo.models import _hugging_face as hf
from zoo.models import _rope
from zoo.models._config import ACTIVATIONS
from zoo.models._decoders import rotary_decoder as decoder
from zoo.models._family import Family
from zoo.models._layering import Names
from zoo.nn._language_model import AbstractLanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class DeepSeekV3Config(decoder.DecoderConfig):
    """The sizes of a `DeepSeekV3`.

    Args:
        query_rank: as in `zoo.nn.LatentAttention`, like the next five.
        kv_rank: the size of the vector that keys and values come from.
        content_size: of the part of a head's query and key that is not rotated.
        rotary_size: of the part that is.
        value_size: of a head's value.
        interleaved: whether neighbouring features are rotated together.
        yarn_strength: how much scores grow with the rotary `factor`: YaRN's `mscale_all_dim`.
        attention_bias: whether the attention's projections have biases.
        num_dense_layers: how many of the first blocks have no experts.
        num_experts: in each of the others.
        top_k: how many of them each token goes to.
        expert_size: the width of each.
        num_shared_experts: how many more there are, which every token goes to.
        num_groups: as in `zoo.nn.Routing`, like the next three.
        top_groups: how many groups a token's experts may come from.
        normalise_top_k: whether the chosen experts' scores are divided by their sum.
        routed_scale: they are then multiplied by this.
        capacity_factor: as in `zoo.nn.MixtureOfExperts`.
        balancing_weight: if given, `zoo.losses.language_modeling` adds the balancing loss times it.
    """

    query_rank: int | None = 1536
    kv_rank: int = 512
    content_size: int = 128
    rotary_size: int = 64
    value_size: int = 128
    interleaved: bool = True
    yarn_strength: float = 0.0
    attention_bias: bool = False
    num_dense_layers: int = dataclasses.field(default=3, metadata={"least": 0})
    num_experts: int = 256
    top_k: int = 8
    expert_size: int = 2048
    num_shared_experts: int = 1
    num_groups: int = 8
    top_groups: int = 4
    normalise_top_k: bool = True
    routed_scale: float = 2.5
    capacity_factor: float | None = None
    balancing_weight: float | None = None


class DeepSeekV3(AbstractLanguageModel):
    """Latent attention, and after a few dense blocks, shared and routed experts.

    Args:
        config: a `DeepSeekV3Config`.
        key: for the initial values.
    """

    def __init__(self, config: DeepSeekV3Config, *, key: PRNGKeyArray):
        def block(dense: bool, k1: PRNGKeyArray, k2: PRNGKeyArray) -> nn.Block:
            feed_forward = decoder.feed_forward(config, k2) if dense else _experts(config, k2)
            return decoder.block(config, _attention(config, k1), feed_forward)

        self.embedding, self.blocks, self.head = decoder.parts(config, block, key, _kinds(config))
        self.norm, self.config = decoder.norm(config), config


def _attention(c: DeepSeekV3Config, key: PRNGKeyArray) -> nn.LatentAttention:
    growth = _rope.yarn_scale(c.rotary.factor, c.yarn_strength) ** 2
    return nn.LatentAttention(
        c.hidden_size,
        c.num_heads,
        kv_rank=c.kv_rank,
        query_rank=c.query_rank,
        content_size=c.content_size,
        rotary_size=c.rotary_size,
        value_size=c.value_size,
        rotary=c.rotary,
        interleaved=c.interleaved,
        scale=growth * (c.content_size + c.rotary_size) ** -0.5,
        dropout=c.attention_dropout,
        use_bias=c.attention_bias,
        implementation=c.implementation,
        init_std=c.init_std,
        key=key,
    )


def _experts(c: DeepSeekV3Config, key: PRNGKeyArray) -> nn.MixtureOfExperts:
    k1, k2 = jax.random.split(key)
    routing = nn.Routing(
        scoring="sigmoid",
        normalise=c.normalise_top_k,
        scale=c.routed_scale,
        groups=c.num_groups,
        top_groups=c.top_groups,
        selection_bias=True,
    )
    return nn.MixtureOfExperts(
        c.hidden_size,
        c.expert_size,
        c.num_experts,
        c.top_k,
        ACTIVATIONS[c.activation],
        capacity_factor=c.capacity_factor,
        routing=routing,
        shared=decoder.feed_forward(c, k1, hidden=c.num_shared_experts * c.expert_size),
        init_std=c.init_std,
        key=k2,
    )


def _kinds(c: DeepSeekV3Config) -> list[bool]:
    return [i < c.num_dense_layers for i in range(c.num_layers)]


_KEYS = decoder.KEYS | {
    "query_rank": "q_lora_rank",
    "kv_rank": "kv_lora_rank",
    "content_size": "qk_nope_head_dim",
    "rotary_size": "qk_rope_head_dim",
    "value_size": "v_head_dim",
    "interleaved": "rope_interleave",
    "attention_bias": "attention_bias",
    "num_dense_layers": "first_k_dense_replace",
    "num_experts": "n_routed_experts",
    "top_k": "num_experts_per_tok",
    "expert_size": "moe_intermediate_size",
    "num_shared_experts": "n_shared_experts",
    "num_groups": "n_group",
    "top_groups": "topk_group",
    "normalise_top_k": "norm_topk_prob",
    "routed_scale": "routed_scaling_factor",
}
_DEFAULTS = {
    "vocab_size": 129280,
    "hidden_size": 7168,
    "intermediate_size": 18432,
    "num_hidden_layers": 61,
    "num_attention_heads": 128,
    "max_position_embeddings": 4096,
    "bos_token_id": 0,
    "eos_token_id": 1,
}
_OTHER_SETTINGS = (
    "auto_map|(qk_)?head_dim|scoring_func|topk_method|moe_layer_freq|ep_size|seq_aux"
    "|aux_loss_alpha|num_(nextn_predict|mtp)_layers"
)
_ATTENTION = decoder.ATTENTION_NAMES | {
    "attention.query_down": "self_attn.q_a_proj",
    "attention.query_norm": "self_attn.q_a_layernorm",
    "attention.key_value_down": "self_attn.kv_a_proj_with_mqa",
    "attention.key_value_norm": "self_attn.kv_a_layernorm",
    "attention.key_value": "self_attn.kv_b_proj",
}
_EXPERTS = decoder.EXPERT_NAMES | {
    "feed_forward.selection_bias": "mlp.gate.e_score_correction_bias",
    "feed_forward.shared.gate": "mlp.shared_experts.gate_proj",
    "feed_forward.shared.up": "mlp.shared_experts.up_proj",
    "feed_forward.shared.down": "mlp.shared_experts.down_proj",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> DeepSeekV3Config:
    stored = {**_DEFAULTS, **stored}
    hf.require(stored, scoring_func=("sigmoid",), topk_method=("noaux_tc",), moe_layer_freq=(1,))
    hf.require(stored, num_key_value_heads=(stored["num_attention_heads"],))
    strength = _rope.settings_in(stored).get("mscale_all_dim") or 0.0
    return DeepSeekV3Config(**decoder.read(stored, "DeepseekV3", _KEYS), yarn_strength=strength)


def _write(c: DeepSeekV3Config) -> dict[str, Any]:
    stored = decoder.write(c, "deepseek_v3", "DeepseekV3", _KEYS)
    if stored["rope_scaling"] and c.yarn_strength:
        stored["rope_scaling"]["mscale_all_dim"] = c.yarn_strength
    return stored | {"num_key_value_heads": c.num_heads}


def _names(c: DeepSeekV3Config) -> Names:
    query = {"attention.query": "self_attn.q_b_proj" if c.query_rank else "self_attn.q_proj"}

    def in_block(dense: bool) -> Names:
        return _ATTENTION | query | (decoder.DENSE_NAMES if dense else _EXPERTS)

    return decoder.names(c, in_block, _kinds(c))


def _example(n: int) -> DeepSeekV3Config:
    sizes: dict[str, Any] = decoder.example_sizes(n, grouped=False) | {"num_dense_layers": 0}
    sizes |= {"query_rank": 6, "kv_rank": 5, "content_size": 3, "rotary_size": 2, "value_size": 4}
    sizes |= {"num_experts": 4 * n, "top_k": 2, "expert_size": 2 * n}
    return DeepSeekV3Config(**sizes, num_groups=2, top_groups=1)


FAMILY = Family(
    model=DeepSeekV3,
    model_types=("deepseek_v3",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=_example,
    dropped=r"layers\.61\..*",  # predicts a second token
    other_settings=f"{decoder.OTHER_SETTINGS}|{_OTHER_SETTINGS}",
    checkpoints={"deepseek_v3": "moonshotai/Moonlight-16B-A3B"},
    **decoder.FAMILY_OPTIONS,
)
