"""T5 on the Hugging Face hub."""

from collections.abc import Mapping
from typing import Any

from zoo.models._encoder_decoders import bart_like
from zoo.models._encoder_decoders.t5 import T5, T5Config
from zoo.models._formats.family import Family, StoredWeight
from zoo.models._formats.keys import (
    BY_HAND,
    NO_EFFECT,
    Key,
    Keys,
    architecture,
    other_settings,
    read_keys,
    write_keys,
)
from zoo.models._formats.names import Names, in_blocks

_KEYS: Keys = {
    "is_causal": Key(only=(True,)),
    "vocab_size": "vocab_size",
    "d_model": "hidden_size",
    "num_layers": "num_layers",
    "num_decoder_layers": "num_decoder_layers",
    "num_heads": "num_heads",
    "d_kv": "head_size",
    "d_ff": "intermediate_size",
    "relative_attention_num_buckets": "num_buckets",
    "relative_attention_max_distance": "max_distance",
    "layer_norm_epsilon": "norm_eps",
    "decoder_start_token_id": "start_id",
    "eos_token_id": "eos_id",
    "dropout_rate": BY_HAND,
    "feed_forward_proj": BY_HAND,
    "dense_act_fn": BY_HAND,
    "is_gated_act": BY_HAND,
    "tie_word_embeddings": BY_HAND,
    "scale_decoder_outputs": BY_HAND,
    "n_positions": NO_EFFECT,
    "initializer_factor": NO_EFFECT,
    "classifier_dropout": NO_EFFECT,
}


def _read(stored: Mapping[str, Any], tensors: set[str] | None) -> T5Config:
    architecture(stored, "T5ForConditionalGeneration", "T5WithLMHeadModel")
    given = {
        key: value for key, value in stored.items() if value is not None or key == "eos_token_id"
    }
    given.setdefault("num_decoder_layers", given.get("num_layers", 6))
    kind = given.get("feed_forward_proj", "relu")
    activation = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
    # transformers 5 ties whatever it is told, unless the checkpoint has a head of its own.
    told_to_tie = given.get("tie_word_embeddings", True)
    scaled = given.get("scale_decoder_outputs", told_to_tie)
    has_head = tensors is None or "lm_head.weight" in tensors
    dropouts = ("dropout", "attention_dropout", "feed_forward_dropout")
    return T5Config(
        **read_keys(given, _KEYS),
        **dict.fromkeys(dropouts, given.get("dropout_rate", 0.1)),
        activation=given.get("dense_act_fn", activation),
        gated=given.get("is_gated_act", kind.startswith("gated-")),
        tie_embeddings=(told_to_tie and scaled) or not has_head,
        scale_features=scaled,
    )


def _write(c: T5Config) -> dict[str, Any]:
    gated = "gated-gelu" if c.activation == "gelu_new" else f"gated-{c.activation}"
    return {
        "model_type": "t5",
        "architectures": ["T5ForConditionalGeneration"],
        **write_keys(c, _KEYS),
        "dropout_rate": c.dropout,
        "feed_forward_proj": gated if c.gated else c.activation,
        "dense_act_fn": c.activation,
        "is_gated_act": c.gated,
        "tie_word_embeddings": c.tie_embeddings,
        "scale_decoder_outputs": c.scale_features,
    }


def _names(c: T5Config) -> Names:
    def attention(ours: str, layer: int, theirs: str) -> dict[str, str]:
        parts = ("query", "key", "value", "output")
        names = {f"{ours}.{part}": f"{layer}.{theirs}.{part[0]}" for part in parts}
        return names | {f"{ours}_norm": f"{layer}.layer_norm"}

    def feed_forward(layer: int) -> dict[str, str]:
        parts = {"gate": "wi_0", "up": "wi_1" if c.gated else "wi", "down": "wo"}
        names = {f"feed_forward.{ours}": f"{layer}.DenseReluDense.{x}" for ours, x in parts.items()}
        return names | {"feed_forward_norm": f"{layer}.layer_norm"}

    own = attention("attention", 0, "SelfAttention")
    cross = attention("cross_attention", 1, "EncDecAttention")
    names: dict[str, str | StoredWeight] = {"embedding": "shared", "head": "lm_head"}
    for side, block in (
        ("encoder", own | feed_forward(1)),
        ("decoder", own | cross | feed_forward(2)),
    ):
        names |= in_blocks(side + ".block.{}.layer.", block, side)
        names[f"{side}_norm"] = f"{side}.final_layer_norm"
        names[f"{side}_bias"] = f"{side}.block.0.layer.0.SelfAttention.relative_attention_bias"
    return names


_COPIES = ("encoder.embed_tokens.weight", "decoder.embed_tokens.weight", "lm_head.weight")

FAMILY = Family(
    model=T5,
    model_types=("t5",),
    read_config=_read,
    write_config=_write,
    names=_names,
    kind="seq2seq",
    example=lambda n: T5Config(
        **bart_like.example_sizes(n), head_size=3, num_buckets=8, max_distance=10
    ),
    tied=dict.fromkeys(_COPIES, "shared.weight"),
    ignored=r".*EncDecAttention\.relative_attention_bias\.weight",  # which nothing reads
    other_settings=other_settings(_KEYS),
    checkpoints={"t5": "google/flan-t5-small"},
)
