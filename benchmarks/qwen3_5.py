"""A step of a four-layer Qwen3.5 of width 384 with AdamW. Three of its layers are recurrent."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import llama

DIM, HIDDEN, HEADS, SIZE, LAYERS = 384, 1344, 6, 128, 4  # in the proportions of Qwen3.5-0.8B
CONFIG = {"model_type": "qwen3_5_text", "architectures": ["Qwen3_5ForCausalLM"]}
CONFIG |= {"vocab_size": llama.VOCAB, "hidden_size": DIM, "intermediate_size": HIDDEN}
CONFIG |= {"num_hidden_layers": LAYERS, "tie_word_embeddings": True}
CONFIG |= {"num_attention_heads": HEADS, "num_key_value_heads": 2, "head_dim": SIZE}
CONFIG |= {"linear_num_key_heads": HEADS, "linear_num_value_heads": HEADS}


def checkpoint() -> llama.Checkpoint:
    width = HEADS * SIZE
    both = {"mlp.gate_proj": (HIDDEN, DIM), "mlp.up_proj": (HIDDEN, DIM)}
    both |= {"mlp.down_proj": (DIM, HIDDEN)}
    both |= {f"{name}_layernorm": (DIM,) for name in ("input", "post_attention")}
    recurrent = {"in_proj_qkv": (3 * width, DIM), "in_proj_z": (width, DIM), "norm": (SIZE,)}
    recurrent |= {"in_proj_a": (HEADS, DIM), "in_proj_b": (HEADS, DIM)}
    recurrent |= {"conv1d": (3 * width, 1, 4), "out_proj": (DIM, width)}
    full = {"q_proj": (2 * width, DIM), "o_proj": (DIM, width)}
    full |= {"k_proj": (2 * SIZE, DIM), "v_proj": (2 * SIZE, DIM)}
    full |= {"q_norm": (SIZE,), "k_norm": (SIZE,)}
    shapes, decays = {"embed_tokens": (llama.VOCAB, DIM), "norm": (DIM,)}, {}
    for i in range(LAYERS):
        mixer, own = ("self_attn", full) if i == LAYERS - 1 else ("linear_attn", recurrent)
        shapes |= {f"layers.{i}.{name}": shape for name, shape in both.items()}
        shapes |= {f"layers.{i}.{mixer}.{name}": shape for name, shape in own.items()}
        for name in ("A_log", "dt_bias") if own is recurrent else ():
            decays[f"model.layers.{i}.{mixer}.{name}"] = np.linspace(-3, 0, HEADS, dtype="f4")
    return CONFIG, llama.random_tensors(shapes) | decays


def zoo_step() -> Iterator[Any]:
    return llama.zoo_step(checkpoint)


def torch_transformers() -> Iterator[Any]:
    return llama.torch_transformers(checkpoint)
