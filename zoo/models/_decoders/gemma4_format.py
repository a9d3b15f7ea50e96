"""The text model of Gemma 4 on the Hugging Face hub."""

from collections.abc import Mapping, Sequence
from typing import Any

from zoo._base import UsageError
from zoo.models._decoders import llama_like
from zoo.models._decoders.gemma4 import Gemma4, Gemma4Config, kinds_of
from zoo.models._formats import rope
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    BY_HAND,
    NO_EFFECT,
    Key,
    Keys,
    architecture,
    checked,
    other_settings,
    read_keys,
    read_local_layers,
    require,
    write_local_layers,
)
from zoo.models._formats.names import Names
from zoo.models._layering import repeated

_ROPE = {
    "full_attention": {
        "rope_type": "proportional",
        "partial_rotary_factor": 0.25,
        "rope_theta": 1e6,
    },
    "sliding_attention": {"rope_theta": 1e4},
}
_KEYS: Keys = {
    **llama_like.GROUPED_KEYS,
    "vocab_size": Key("vocab_size", 262144),
    "hidden_size": Key("hidden_size", 2304),
    "intermediate_size": Key("intermediate_size", 9216),
    "num_hidden_layers": Key("num_layers", 30),
    "num_attention_heads": Key("num_heads", 8),
    "num_key_value_heads": Key("num_kv_heads", 4),
    "head_dim": Key("head_size", 256),
    "max_position_embeddings": Key("max_length", 131072),
    "bos_token_id": Key("bos_id", 2),
    "eos_token_id": Key("eos_id", 1),
    "hidden_activation": "activation",
    "sliding_window": "sliding_window",
    "final_logit_softcapping": "logit_cap",
    "attention_bias": "attention_bias",
    "attention_k_eq_v": "keys_as_values",
    "num_kv_shared_layers": "num_borrowing_layers",
    "use_double_wide_mlp": "wide_borrowers",
    "hidden_size_per_layer_input": Key(default=256),
    "vocab_size_per_layer_input": Key(default=262144),
    "global_head_dim": Key(default=512),
    "rope_parameters": Key(default=_ROPE),
    "use_bidirectional_attention": Key(only=("vision",)),  # which changes nothing for text
    "per_layer_config|num_global_key_value_heads": BY_HAND,
    "expert_intermediate_size": NO_EFFECT,
    "hidden_act": NO_EFFECT,
}
_EXPERT_KEYS = {
    "num_experts": "num_experts",
    "top_k_experts": "top_k",
    "moe_intermediate_size": "expert_size",
}
_BLOCK = {
    **llama_like.ATTENTION_NAMES,
    **llama_like.DENSE_NAMES,
    "after_attention": "post_attention_layernorm",
    "feed_forward_norm": "pre_feedforward_layernorm",
    "after_feed_forward": "post_feedforward_layernorm",
    "layer_input.gate": "per_layer_input_gate",
    "layer_input.output": "per_layer_projection",
    "layer_input.norm": "post_per_layer_input_norm",
    "output_scale": "layer_scalar",
}
_EXPERTS: Names = {
    **llama_like.fused_expert_names("experts"),
    "feed_forward.router": "router.proj",
    "feed_forward.router_norm.weight": "router.scale",
    "feed_forward.expert_scales": "router.per_expert_scale",
    "feed_forward.input_norm": "pre_feedforward_layernorm_2",
    "feed_forward.output_norm": "post_feedforward_layernorm_2",
    "feed_forward.shared.parts.0": "pre_feedforward_layernorm",
    **{f"feed_forward.shared.parts.1.{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    "feed_forward.shared.parts.2": "post_feedforward_layernorm_1",
}
_LAYER_EMBEDDINGS = {
    "layer_embeddings.table": "model.embed_tokens_per_layer",
    "layer_embeddings.projection": "model.per_layer_model_projection",
    "layer_embeddings.norm": "model.per_layer_projection_norm",
}


def _global_sizes(stored: Mapping[str, Any], local: Sequence[bool]) -> dict[str, Any]:
    """transformers first had two keys for these, and now lists how each layer differs."""
    if "per_layer_config" not in stored:
        heads = stored.get("num_global_key_value_heads") if stored.get("attention_k_eq_v") else None
        return {"global_head_size": stored["global_head_dim"], "num_global_kv_heads": heads}
    listed = {int(i): changes for i, changes in (stored["per_layer_config"] or {}).items()}
    last = listed.get(len(local) - 1, {})
    alike = all(listed.get(i, {}) == ({} if x else last) for i, x in enumerate(local))
    if not alike or last.keys() - {"head_dim", "num_key_value_heads"}:
        raise UsageError(
            "config.json has a per_layer_config that zoo does not implement. It supports one "
            "head_dim and num_key_value_heads for all the layers with full attention."
        )
    return {
        "global_head_size": last.get("head_dim"),
        "num_global_kv_heads": last.get("num_key_value_heads"),
    }


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> Gemma4Config:
    stored = checked(stored, _KEYS)
    architecture(stored, "Gemma4ForCausalLM")
    fields, length = read_keys(stored, _KEYS), stored["max_position_embeddings"]
    local = repeated(read_local_layers(stored, Gemma4Config.local_layers), fields["num_layers"])
    local[-1] = False  # whatever the file says
    if size := stored["hidden_size_per_layer_input"]:
        require(stored, vocab_size_per_layer_input=(fields["vocab_size"],))
    if stored.get("enable_moe_block"):
        fields |= {field: stored[key] for key, field in _EXPERT_KEYS.items()}
    return Gemma4Config(
        **fields,
        **_global_sizes(stored, local),
        rotary=rope.read(rope.settings_by_layer(stored, "full_attention", 1e6), length),
        local_rotary=rope.read(rope.settings_by_layer(stored, "sliding_attention", 1e4), length),
        local_layers=tuple(local),
        layer_input_size=size or None,
    )


def _write(c: Gemma4Config) -> dict[str, Any]:
    stored, local = (
        llama_like.write(c, "gemma4_text", "Gemma4", _KEYS),
        repeated(c.local_layers, c.num_layers),
    )
    if local[-1]:
        raise UsageError("For Gemma 4, transformers needs the last layer to be global.")
    for key in ("rope_theta", "rope_scaling", "partial_rotary_factor"):
        stored.pop(key, None)
    stored |= {
        "global_head_dim": c.global_head_size or stored["head_dim"],
        "num_global_key_value_heads": c.num_global_kv_heads,
        "hidden_size_per_layer_input": c.layer_input_size or 0,
        "vocab_size_per_layer_input": c.vocab_size,
        "enable_moe_block": c.num_experts is not None,
        **{key: c.num_experts and getattr(c, field) for key, field in _EXPERT_KEYS.items()},
    }
    if c.num_global_kv_heads and not c.keys_as_values:  # which the two keys cannot say
        changes = {
            "head_dim": stored["global_head_dim"],
            "num_key_value_heads": c.num_global_kv_heads,
        }
        stored["per_layer_config"] = {str(i): changes for i, x in enumerate(local) if not x}
    rotaries = rope.write_by_layer(everywhere=c.rotary, local=c.local_rotary)
    return stored | write_local_layers(local) | rotaries


def _names(c: Gemma4Config) -> Names:
    block: Names = {**_BLOCK, **_EXPERTS} if c.num_experts else _BLOCK
    return {**llama_like.names(c, lambda _: block, kinds_of(c)), **_LAYER_EMBEDDINGS}


def _example(n: int) -> Gemma4Config:
    sizes: dict[str, Any] = llama_like.example_sizes(n) | {"num_layers": 2 * n + 2}
    sizes |= {"num_borrowing_layers": 2 * n, "layer_input_size": n, "global_head_size": 8}
    return Gemma4Config(**sizes, sliding_window=3, local_layers=(True, False), keys_as_values=True)


FAMILY = Family(
    model=Gemma4,
    model_types=("gemma4_text",),
    wrapped_in={"gemma4": "gemma4_text"},
    read_config=_read,
    write_config=_write,
    names=_names,
    example=_example,
    carried=r"layers\.\d+\.self_attn\.(k_proj|v_proj|k_norm)\.\w+",  # of layers that borrow
    other_settings=other_settings(_KEYS),
    checkpoints={"gemma4": "google/gemma-4-E2B-it"},
    **llama_like.FAMILY_OPTIONS,
)
