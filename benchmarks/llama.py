"""A step of a six-layer Llama of width 384 with AdamW, on 8 sequences of 256 tokens."""

import json
import math
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import common

DIM, HIDDEN, LAYERS, HEADS, KV_HEADS, VOCAB = 384, 1024, 6, 6, 2, 8192
SIZE, RATE, DECAY = DIM // HEADS, 1e-3, 0.01
TOKENS = np.random.default_rng(0).integers(0, VOCAB, (8, 256), np.int32)
SHAPES = {"self_attn.q": (DIM, DIM), "self_attn.o": (DIM, DIM), "mlp.down": (DIM, HIDDEN)}
SHAPES |= dict.fromkeys(["self_attn.k", "self_attn.v"], (KV_HEADS * SIZE, DIM))
SHAPES |= dict.fromkeys(["mlp.gate", "mlp.up"], (HIDDEN, DIM))


Checkpoint = tuple[dict[str, Any], dict[str, np.ndarray]]  # its config, and its tensors


def random_tensors(shapes: dict[str, Any]) -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {
        f"model.{name}.weight": 0.02 * random.standard_normal(shape, "f4") + (len(shape) == 1)
        for name, shape in shapes.items()
    }


def tensors() -> dict[str, np.ndarray]:
    shapes = {"embed_tokens": (VOCAB, DIM), "norm": (DIM,)}
    for i in range(LAYERS):
        shapes |= {f"layers.{i}.{name}_proj": shape for name, shape in SHAPES.items()}
        shapes |= {f"layers.{i}.{name}_layernorm": (DIM,) for name in ("input", "post_attention")}
    return random_tensors(shapes)


def checkpoint() -> Checkpoint:
    config = {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "vocab_size": VOCAB}
    config |= {"hidden_size": DIM, "intermediate_size": HIDDEN, "num_hidden_layers": LAYERS}
    config |= {"num_attention_heads": HEADS, "num_key_value_heads": KV_HEADS, "rope_theta": 1e4}
    config |= {"tie_word_embeddings": True, "rms_norm_eps": 1e-6, "max_position_embeddings": 256}
    return config, tensors()


def loaded(load: Callable[[str], Any], make: Callable[[], Checkpoint]) -> Any:
    """Every contender starts from one checkpoint."""
    from safetensors.numpy import save_file

    config, weights = make()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(config))
        save_file(weights, Path(folder) / "model.safetensors", {"format": "pt"})
        return load(folder)


def adamw() -> Any:
    import optax

    return optax.adamw(RATE, weight_decay=DECAY)


def next_token_loss(logits: Any, tokens: Any) -> Any:
    import optax

    return optax.softmax_cross_entropy_with_integer_labels(logits[:, :-1], tokens[:, 1:]).mean()


def zoo_step(make: Callable[[], Checkpoint] = checkpoint, **sizes: int) -> Iterator[Any]:
    import jax

    import zoo

    mesh = zoo.make_mesh(**sizes, devices=common.use_devices(math.prod(sizes.values())))
    model, batch = loaded(zoo.from_pretrained, make), {"tokens": TOKENS}
    trainer = zoo.Trainer(zoo.losses.language_modeling, adamw(), mesh)
    program = {"hlo": zoo.explain(trainer, model, batch).hlo, "mesh": mesh.shape} if sizes else {}
    state = trainer.init(model, key=jax.random.key(0))
    return common.rounds(trainer.step, state, batch, **program)


def eqx_zoo(make: Callable[[], Checkpoint] = checkpoint, in_turn: bool = False) -> Iterator[Any]:
    import jax
    from eqx_zoo import CausalLM

    def loss(model: Any, tokens: Any) -> Any:
        def logits_of(row: Any) -> Any:
            return model(row)[0]

        logits = jax.lax.map(logits_of, tokens) if in_turn else jax.vmap(logits_of)(tokens)
        return next_token_loss(logits, tokens)

    return common.equinox_rounds(loss, loaded(CausalLM.from_pretrained, make), adamw(), TOKENS)


def torch_transformers(make: Callable[[], Checkpoint] = checkpoint) -> Iterator[Any]:
    import torch
    from transformers import AutoModelForCausalLM

    model = loaded(AutoModelForCausalLM.from_pretrained, make).to(common.torch_device()).train()
    tokens = torch.tensor(TOKENS, dtype=torch.long, device=model.device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, weight_decay=DECAY, fused=True)
    return common.torch_rounds(
        lambda: model(tokens, labels=tokens, use_cache=False).loss, optimizer
    )
