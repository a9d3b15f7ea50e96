"""DeepSeek-V3 on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._decoders import llama_like
from zoo.models._decoders.deepseek_v3 import DeepSeekV3, DeepSeekV3Config, dense_layers
from zoo.models._formats import rope
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    checked,
    other_settings,
    require,
)
from zoo.models._formats.names import Names

_KEYS: Keys = {
    **llama_like.KEYS,
    "vocab_size": Key("vocab_size", 129280),
    "hidden_size": Key("hidden_size", 7168),
    "intermediate_size": Key("intermediate_size", 18432),
    "num_hidden_layers": Key("num_layers", 61),
    "num_attention_heads": Key("num_heads", 128),
    "max_position_embeddings": Key("max_length", 4096),
    "bos_token_id": Key("bos_id", 0),
    "eos_token_id": Key("eos_id", 1),
    "q_lora_rank": "query_rank",
    "kv_lora_rank": "kv_rank",
    "qk_nope_head_dim": "content_size",
    "qk_rope_head_dim": "rotary_size",
    "v_head_dim": "value_size",
    "rope_interleave": "interleaved",
    "attention_bias": "attention_bias",
    "first_k_dense_replace": "num_dense_layers",
    "n_routed_experts": "num_experts",
    "num_experts_per_tok": "top_k",
    "moe_intermediate_size": "expert_size",
    "n_shared_experts": "num_shared_experts",
    "n_group": "num_groups",
    "topk_group": "top_groups",
    "norm_topk_prob": "normalise_top_k",
    "routed_scaling_factor": "routed_scale",
    "scoring_func": Key(only=("sigmoid",)),
    "topk_method": Key(only=("noaux_tc",)),
    "moe_layer_freq": Key(only=(1,)),
    "(qk_)?head_dim": NO_EFFECT,
    "ep_size": NO_EFFECT,
    "seq_aux": NO_EFFECT,
    "aux_loss_alpha": NO_EFFECT,
    "num_(nextn_predict|mtp)_layers": NO_EFFECT,
    "auto_map": NO_EFFECT,
}
_ATTENTION = llama_like.ATTENTION_NAMES | {
    "attention.query_down": "self_attn.q_a_proj",
    "attention.query_norm": "self_attn.q_a_layernorm",
    "attention.key_value_down": "self_attn.kv_a_proj_with_mqa",
    "attention.key_value_norm": "self_attn.kv_a_layernorm",
    "attention.key_value": "self_attn.kv_b_proj",
}
_EXPERTS = {
    "feed_forward.selection_bias": "mlp.gate.e_score_correction_bias",
    "feed_forward.shared.gate": "mlp.shared_experts.gate_proj",
    "feed_forward.shared.up": "mlp.shared_experts.up_proj",
    "feed_forward.shared.down": "mlp.shared_experts.down_proj",
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> DeepSeekV3Config:
    stored = checked(stored, _KEYS)
    require(stored, num_key_value_heads=(stored["num_attention_heads"],))
    strength = rope.settings_in(stored).get("mscale_all_dim") or 0.0
    return DeepSeekV3Config(**llama_like.read(stored, "DeepseekV3", _KEYS), yarn_strength=strength)


def _write(c: DeepSeekV3Config) -> dict[str, Any]:
    stored = llama_like.write(c, "deepseek_v3", "DeepseekV3", _KEYS)
    if stored["rope_scaling"] and c.yarn_strength:
        stored["rope_scaling"]["mscale_all_dim"] = c.yarn_strength
    return stored | {"num_key_value_heads": c.num_heads}


def _names(c: DeepSeekV3Config) -> Names:
    query = {"attention.query": "self_attn.q_b_proj" if c.query_rank else "self_attn.q_proj"}

    def in_block(dense: bool) -> Names:
        experts = {**llama_like.expert_names(c), **_EXPERTS}
        return {**_ATTENTION, **query, **(llama_like.DENSE_NAMES if dense else experts)}

    return llama_like.names(c, in_block, dense_layers(c))


def _example(n: int) -> DeepSeekV3Config:
    sizes: dict[str, Any] = llama_like.example_sizes(n, grouped=False) | {"num_dense_layers": 0}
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
    other_settings=other_settings(_KEYS),
    in_float32=("**.router.weight",),
    checkpoints={"deepseek_v3": "moonshotai/Moonlight-16B-A3B"},
    **llama_like.FAMILY_OPTIONS,
)
