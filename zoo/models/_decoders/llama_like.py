"""What the decoders that are laid out like Llama share on the Hugging Face hub."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zoo.models._decoders.config import DecoderConfig, GroupedConfig
from zoo.models._formats import rope
from zoo.models._formats.extras import Extras
from zoo.models._formats.family import StoredWeight
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    architecture,
    checked,
    read_keys,
    write_keys,
)
from zoo.models._formats.names import Names, fused, names_in_stacks

KEYS: Keys = {
    "vocab_size": "vocab_size",
    "hidden_size": "hidden_size",
    "num_hidden_layers": "num_layers",
    "num_attention_heads": "num_heads",
    "intermediate_size": "intermediate_size",
    "max_position_embeddings": "max_length",
    "hidden_act": "activation",
    "rms_norm_eps": "norm_eps",
    "attention_dropout": "attention_dropout",
    "tie_word_embeddings": "tie_embeddings",
    "initializer_range": "init_std",
    "bos_token_id": "bos_id",
    "eos_token_id": "eos_id",
    "attn_logit_softcapping": Key(only=()),
    "final_logit_softcapping": Key(only=()),
    "clip_qkv": Key(only=()),
    "is_causal": Key(only=(True,)),
    "pretraining_tp": NO_EFFECT,
    **rope.KEYS,
}
GROUPED_KEYS: Keys = {**KEYS, "num_key_value_heads": "num_kv_heads", "head_dim": "head_size"}
FAMILY_OPTIONS: dict[str, Any] = {
    "prefix": "model.",
    "tied": {"lm_head.weight": "model.embed_tokens.weight"},
    "ignored": r".*rotary_emb\.inv_freq",
}


def read(
    stored: Mapping[str, Any], name: str, keys: Keys, *, partial: bool = False
) -> dict[str, Any]:
    """Fields of the config of a `{name}ForCausalLM`. `partial` is as in `rope.read`."""
    architecture(stored, f"{name}ForCausalLM")
    stored = checked(stored, keys)
    length = stored.get("max_position_embeddings", DecoderConfig.max_length)
    rotary = rope.read(rope.settings_in(stored), length, partial=partial)
    return read_keys(stored, keys) | {"rotary": rotary}


def write(c: DecoderConfig, model_type: str, name: str, keys: Keys) -> dict[str, Any]:
    stored = {"model_type": model_type, "architectures": [f"{name}ForCausalLM"]}
    written: dict[str, Any] = stored | write_keys(c, keys) | rope.write(c.rotary)
    if isinstance(c, GroupedConfig):
        written["num_key_value_heads"] = c.num_kv_heads or c.num_heads
        written["head_dim"] = c.head_size or c.hidden_size // c.num_heads
    return written


ATTENTION_NAMES = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "attention.query_norm": "self_attn.q_norm",
    "attention.key_norm": "self_attn.k_norm",
    "feed_forward_norm": "post_attention_layernorm",
}
DENSE_NAMES = {f"feed_forward.{name}": f"mlp.{name}_proj" for name in ("gate", "up", "down")}


def expert_names(c: DecoderConfig) -> dict[str, str | StoredWeight]:
    router = {"feed_forward.router": "mlp.gate"}
    if Extras.of(c).layout.fused_experts:
        return {**router, **fused_expert_names("mlp.experts")}
    each = {
        f"feed_forward.{x}": f"mlp.experts.{{}}.{x}_proj.weight" for x in ("gate", "up", "down")
    }
    return {**router, **each}


def fused_expert_names(start: str) -> dict[str, StoredWeight]:
    halves = {"feed_forward.gate": 1, "feed_forward.up": 1}
    down = StoredWeight(name=f"{start}.down_proj", kept=1)
    return fused(f"{start}.gate_up_proj", halves, kept=1) | {"feed_forward.down": down}


def names(
    c: DecoderConfig, in_block: Callable[[Any], Names], kinds: Sequence[Any] | None = None
) -> dict[str, str | StoredWeight]:
    """The whole table. `in_block` gives a block's rows, from its kind."""
    blocks = names_in_stacks(kinds or [None] * c.num_layers, "model.layers.{}.", in_block)
    return {"embedding": "model.embed_tokens", **blocks, "norm": "model.norm", "head": "lm_head"}


def example_sizes(n: int, *, grouped: bool = True) -> dict[str, Any]:
    widths = {"vocab_size": 53, "hidden_size": 8 * n, "intermediate_size": 6 * n}
    sizes = widths | {"num_layers": n, "num_heads": 2 * n}
    return sizes | {"num_kv_heads": n} if grouped else sizes
