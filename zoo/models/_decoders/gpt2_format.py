"""GPT-2 on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._decoders.gpt2 import GPT2, GPT2Config
from zoo.models._formats.family import Family, StoredWeight
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    architecture,
    checked,
    other_settings,
    read_keys,
    write_keys,
)
from zoo.models._formats.names import QKV, fused, in_blocks

_KEYS: Keys = {
    "vocab_size": "vocab_size",
    "n_embd": "hidden_size",
    "n_layer": "num_layers",
    "n_head": "num_heads",
    "n_inner": "intermediate_size",
    "n_positions": "max_length",
    "activation_function": "activation",
    "layer_norm_epsilon": "norm_eps",
    "resid_pdrop": Key("dropout", 0.1),
    "attn_pdrop": Key("attention_dropout", 0.1),
    "tie_word_embeddings": "tie_embeddings",
    "initializer_range": "init_std",
    "bos_token_id": Key("bos_id", 50256),
    "eos_token_id": Key("eos_id", 50256),
    "embd_pdrop": Key(default=0.1),
    "hidden_size": Key(same_as="n_embd"),
    "num_hidden_layers": Key(same_as="n_layer"),
    "num_attention_heads": Key(same_as="n_head"),
    "max_position_embeddings": Key(same_as="n_positions"),
    "scale_attn_weights": Key(only=(True,)),
    "scale_attn_by_inverse_layer_idx": Key(only=(False,)),
    "is_causal": Key(only=(True,)),
    "n_ctx": NO_EFFECT,
    r"summary_\w+": NO_EFFECT,
    "reorder_and_upcast_attn": NO_EFFECT,
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> GPT2Config:
    architecture(stored, "GPT2LMHeadModel", "GPT2Model")
    stored = checked(stored, _KEYS)
    own_dropout = None if stored["embd_pdrop"] == stored["resid_pdrop"] else stored["embd_pdrop"]
    return GPT2Config(**read_keys(stored, _KEYS), embedding_dropout=own_dropout)


def _write(c: GPT2Config) -> dict[str, Any]:
    return {
        "model_type": "gpt2",
        "architectures": ["GPT2LMHeadModel"],
        "embd_pdrop": c.dropout if c.embedding_dropout is None else c.embedding_dropout,
        **write_keys(c, _KEYS),
    }


def _names(config: GPT2Config) -> dict[str, str | StoredWeight]:
    # The checkpoints' matrices are (in, out), with queries, keys and values side by side.
    block: dict[str, str | StoredWeight] = {
        "attention_norm": "ln_1",
        **fused("attn.c_attn", QKV, transposed=True),
        "attention.output": StoredWeight(name="attn.c_proj", transposed=True),
        "feed_forward_norm": "ln_2",
        "feed_forward.up": StoredWeight(name="mlp.c_fc", transposed=True),
        "feed_forward.down": StoredWeight(name="mlp.c_proj", transposed=True),
    }
    return {
        "embedding": "transformer.wte",
        "position_embedding": "transformer.wpe.weight",
        **in_blocks("transformer.h.{}.", block),
        "norm": "transformer.ln_f",
        "head": "lm_head",
    }


def _example(n: int) -> GPT2Config:
    sizes: dict[str, Any] = {"hidden_size": 4 * n, "num_layers": n, "num_heads": n}
    return GPT2Config(**sizes, vocab_size=53, max_length=64, dropout=0.1)


FAMILY = Family(
    model=GPT2,
    model_types=("gpt2",),
    read_config=_read,
    write_config=_write,
    names=_names,
    example=_example,
    prefix="transformer.",
    tied={"lm_head.weight": "transformer.wte.weight"},
    other_settings=other_settings(_KEYS),
    ignored=r".*\.attn\.(masked_)?bias",
    checkpoints={"gpt2": "openai-community/gpt2"},
)
