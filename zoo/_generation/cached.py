"""Generating in one compiled loop, with a cache of keys and values."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int

from zoo._generation.sampling import Sampling
from zoo._inspection import inherits
from zoo._kernels.loops import unstack_for_decoding
from zoo._parallel.batched import batched
from zoo._sharding.constraints import constrain
from zoo._sharding.split import REPLICATED
from zoo.nn import Attention, Block, KVCache, Stack
from zoo.nn._language_model import AbstractLanguageModel, has_standard_shape
from zoo.nn._parts import call_part, is_tokenwise
from zoo.nn._positions import default_positions


def can_cache(model: Any) -> bool:
    """Whether tokens meet only in causal attention, so that its cache is all that they leave."""
    if not has_standard_shape(model):
        return False
    if not inherits(model.blocks, Stack, "__call__", "with_loss", "scan"):
        return False
    if not inherits(block := model.blocks.layers, Block, "__call__", "with_loss"):
        return False
    if not inherits(attention := block.attention, Attention, "__call__") or not attention.causal:
        return False
    parts = [model.embedding, model.norm, model.head]
    parts += [block.attention_norm, block.feed_forward, block.feed_forward_norm]
    parts += [attention.query, attention.key, attention.value, attention.output]
    parts += [attention.query_norm, attention.key_norm]
    return all(map(is_tokenwise, parts))


def generate_cached(
    model: AbstractLanguageModel, prompts: Any, mask: Any, count: int, sampling: Sampling
) -> Int[Array, "batch count"]:
    layers = unstack_for_decoding(model.blocks.layers, count)
    return _generate(model, layers, prompts, mask, count, sampling)


@eqx.filter_jit
def _generate(
    model: AbstractLanguageModel,
    layers: list[Block] | None,
    prompts: Int[Array, "batch time"],
    mask: Bool[Array, "batch time"],
    count: int,
    sampling: Sampling,
) -> Int[Array, "batch count"]:
    size, time = prompts.shape
    mask = jnp.pad(mask, ((0, 0), (0, count)), constant_values=True)

    def advance(tokens: Array, mask: Array, buffers: Any, start: Array) -> tuple[Array, Any]:
        """One row's logits after `tokens`. `start` is shared, so updates need no scatter."""
        positions = default_positions(len(mask), mask, None)
        positions = jax.lax.dynamic_slice_in_dim(positions, start, len(tokens))

        def apply(block: Block, x: Array, key: None, each: Any = None) -> tuple[Array, Any]:
            if each is None:
                cache = block.attention.init_cache(len(mask))
            else:
                cache = KVCache(each[0], each[1], start)
            x, cache = block(x, cache=cache, mask=mask, positions=positions)
            return x, (cache.keys, cache.values)

        x = model.embed_rows(call_part(model.embedding, tokens), positions)
        if buffers is None or layers is None:
            x, buffers = model.blocks.scan(apply, x, each=buffers)
        else:
            buffers = list(buffers)
            for i, block in enumerate(layers):
                x, buffers[i] = apply(block, x, None, buffers[i])
        return model.read_out(call_part(model.norm, x[-1:]))[0], buffers

    def step(carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        i, out, buffers = carry
        logits, buffers = batched(advance)(out[:, -1:], mask, buffers, time + i - 1)
        return i + 1, sampling.extend(out, i, logits), buffers

    def unfinished(carry: tuple[Array, Array, Any]) -> Array:
        i, out, _ = carry
        return (i < count) & ~sampling.finished(out).all()

    logits, buffers = batched(advance)(prompts, mask, None, jnp.int32(0))
    if layers is not None:
        buffers = [tuple(buffer[:, i] for buffer in buffers) for i in range(len(layers))]
    out = sampling.extend(jnp.zeros((size, count), jnp.int32), 0, logits)
    _, out, _ = jax.lax.while_loop(unfinished, step, (jnp.int32(1), out, buffers))
    return constrain(out, REPLICATED)
