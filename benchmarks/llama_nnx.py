"""The Llama of llama.py in Flax NNX, with weights and activations sharded by hand."""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from benchmarks import common
from benchmarks.llama import (
    DIM,
    LAYERS,
    SHAPES,
    SIZE,
    TOKENS,
    VOCAB,
    adamw,
    next_token_loss,
    tensors,
)

BATCH = ("data", "fsdp")


def _rotated(x: Any) -> Any:
    angles = jnp.arange(x.shape[1])[:, None, None] * 1e4 ** -(jnp.arange(SIZE // 2) / (SIZE // 2))
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def flax_nnx(data: int = 1, fsdp: int = 1, tensor: int = 1) -> Iterator[Any]:
    mesh, on = common.peer_mesh(data=data, fsdp=fsdp, tensor=tensor)
    stored, rngs = tensors(), nnx.Rngs(0)

    def held(x: Any, *parts: Any) -> Any:
        return jax.lax.with_sharding_constraint(x, on(BATCH, None, *parts))

    def weight(name: str, *parts: Any) -> Any:
        x = stored[f"model.{name}.weight"]
        return nnx.Param(jax.device_put(x.T if "proj" in name else x, on(*parts)))

    def norm(name: str) -> Any:
        layer = nnx.RMSNorm(DIM, rngs=rngs)
        layer.scale = weight(name)
        return layer

    class Block(nnx.Module):
        def __init__(self, i: int):
            for name, shape in SHAPES.items():
                layer = nnx.Linear(*shape[::-1], use_bias=False, rngs=rngs)
                parts = ("tensor", "fsdp") if name.endswith(("o", "down")) else ("fsdp", "tensor")
                layer.kernel = weight(f"layers.{i}.{name}_proj", *parts)
                setattr(self, name.split(".")[1], layer)
            self.first = norm(f"layers.{i}.input_layernorm")
            self.second = norm(f"layers.{i}.post_attention_layernorm")

        def __call__(self, x: Any) -> Any:
            y = self.first(x)
            q, k, v = (
                held(f(y), "tensor").reshape(*x.shape[:2], -1, SIZE)
                for f in (self.q, self.k, self.v)
            )
            y = jax.nn.dot_product_attention(_rotated(q), _rotated(k), v, is_causal=True)
            x = x + held(self.o(y.reshape(x.shape)))
            y = self.second(x)
            return x + held(self.down(held(jax.nn.silu(self.gate(y)) * self.up(y), "tensor")))

    class Llama(nnx.Module):
        def __init__(self) -> None:
            self.embed, self.norm = nnx.Embed(VOCAB, DIM, rngs=rngs), norm("norm")
            self.embed.embedding = weight("embed_tokens", "tensor", "fsdp")
            self.blocks = nnx.Sequential(*map(Block, range(LAYERS)))

        def __call__(self, tokens: Any) -> Any:
            return held(
                self.embed.attend(self.norm(self.blocks(held(self.embed(tokens))))), "tensor"
            )

    model = Llama()
    graph, state = nnx.split((model, nnx.Optimizer(model, adamw(), wrt=nnx.Param)))
    shardings = jax.tree.map(lambda x: x.sharding if x.ndim else on(), state)

    def step(state: Any, tokens: Any) -> Any:
        model, optimizer = nnx.merge(graph, state)
        loss, grads = nnx.value_and_grad(lambda m: next_token_loss(m(tokens), tokens))(model)
        optimizer.update(model, grads)
        return nnx.state((model, optimizer)), loss

    state, tokens = jax.device_put(state, shardings), jax.device_put(TOKENS, on(BATCH))
    jitted = jax.jit(step, donate_argnums=0, out_shardings=(shardings, on()))
    hlo = jitted.lower(state, tokens).compile().as_text()
    jax.clear_caches()  # so that the first round compiles, as the others' does
    return common.rounds(jitted, state, tokens, hlo=hlo, mesh=mesh.shape)
