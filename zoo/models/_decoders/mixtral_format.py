"""Mixtral on the Hugging Face hub."""

from zoo.models._decoders import llama_like
from zoo.models._decoders.llama_format import MISTRAL
from zoo.models._decoders.mixtral import Mixtral, MixtralConfig
from zoo.models._formats.family import Family
from zoo.models._formats.keys import (
    NO_EFFECT,
    Key,
    Keys,
    other_settings,
)

_KEYS: Keys = {
    **MISTRAL,
    "rms_norm_eps": Key("norm_eps", 1e-5),
    "rope_theta": Key(default=1e6),
    "sliding_window": "sliding_window",
    "num_local_experts": "num_experts",
    "num_experts": Key(same_as="num_local_experts"),
    "num_experts_per_tok": "top_k",
    "router_aux_loss_coef": "balancing_weight",
    "router_jitter_noise": Key(only=(0,)),
    "output_router_logits": NO_EFFECT,
}
_NAMES = llama_like.ATTENTION_NAMES | {
    "feed_forward.router": "block_sparse_moe.gate",
    "feed_forward.gate": "block_sparse_moe.experts.{}.w1.weight",
    "feed_forward.down": "block_sparse_moe.experts.{}.w2.weight",
    "feed_forward.up": "block_sparse_moe.experts.{}.w3.weight",
}


FAMILY = Family(
    model=Mixtral,
    model_types=("mixtral",),
    read_config=lambda stored, _: MixtralConfig(**llama_like.read(stored, "Mixtral", _KEYS)),
    write_config=lambda c: llama_like.write(c, "mixtral", "Mixtral", _KEYS),
    names=lambda c: llama_like.names(c, lambda _: _NAMES),
    example=lambda n: MixtralConfig(**llama_like.example_sizes(n), num_experts=2 * n),
    other_settings=other_settings(_KEYS),
    checkpoints={"mixtral": "mistralai/Mixtral-8x7B-v0.1"},
    **llama_like.FAMILY_OPTIONS,
)
