"""A step of a two-layer Qwen3 with 64 experts of width 256, top 4, on 8x256 tokens with AdamW."""

from collections.abc import Iterator
from typing import Any

from benchmarks import llama

DIM, EXPERTS, LAYERS, HEADS = 256, 64, 2, 4
CONFIG = {"model_type": "qwen3_moe", "architectures": ["Qwen3MoeForCausalLM"]}
CONFIG |= {"vocab_size": llama.VOCAB, "hidden_size": DIM, "num_hidden_layers": LAYERS}
CONFIG |= {"num_attention_heads": HEADS, "num_key_value_heads": HEADS, "head_dim": DIM // HEADS}
CONFIG |= {"num_experts": EXPERTS, "num_experts_per_tok": 4, "moe_intermediate_size": DIM}
CONFIG |= {"intermediate_size": DIM, "norm_topk_prob": True, "router_aux_loss_coef": 0.0}
CONFIG |= {"tie_word_embeddings": True, "rms_norm_eps": 1e-6, "rope_theta": 1e4}
CONFIG |= {"max_position_embeddings": 256}


def checkpoint() -> llama.Checkpoint:
    layer = {f"self_attn.{name}_proj": (DIM, DIM) for name in "qkvo"}
    layer |= {f"self_attn.{name}_norm": (DIM // HEADS,) for name in "qk"}
    layer |= {f"{name}_layernorm": (DIM,) for name in ("input", "post_attention")}
    layer["mlp.gate"] = (EXPERTS, DIM)
    for expert in range(EXPERTS):
        layer |= {
            f"mlp.experts.{expert}.{name}_proj": (DIM, DIM) for name in ("gate", "up", "down")
        }
    shapes = {"embed_tokens": (llama.VOCAB, DIM), "norm": (DIM,)}
    shapes |= {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    return CONFIG, llama.random_tensors(shapes)


def zoo_step() -> Iterator[Any]:
    return llama.zoo_step(checkpoint)


def eqx_zoo() -> Iterator[Any]:
    """A sequence at a time, since its experts do not run under vmap."""
    return llama.eqx_zoo(checkpoint, in_turn=True)


def torch_transformers() -> Iterator[Any]:
    return llama.torch_transformers(checkpoint)
