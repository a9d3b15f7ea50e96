"""Generating tokens in one compiled loop."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from zoo._errors import UsageError, check_count
from zoo._parallel.batched import batched
from zoo._parallel.cpu import on_cpu
from zoo._sharding.constraints import constrain
from zoo._sharding.layout import arrays_in, with_arrays
from zoo._sharding.placement import mesh_of, shard, to_host
from zoo._sharding.show import shard_shape
from zoo._sharding.split import REPLICATED
from zoo.models._decoder import AbstractDecoder
from zoo.nn import KVCache, Stack
from zoo.nn._rotary import default_positions


class Sampling(NamedTuple):
    """None switches a setting off. Arrays, so that a new value compiles nothing."""

    temperature: Float[ArrayLike, ""] | None
    top_k: int | None
    top_p: Float[ArrayLike, ""] | None


def generate(
    model: AbstractDecoder,
    tokens: Int[ArrayLike, "batch time"] | Sequence[Sequence[int]],
    max_new_tokens: int = 32,
    mask: Bool[ArrayLike, "batch time"] | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_id: int | Sequence[int] | None = None,
    key: PRNGKeyArray | None = None,
) -> Int[Array, "batch max_new_tokens"]:
    """Continues each prompt, on the mesh that the model's weights are on.

    Pad prompts on the left, with `mask` False there. Temperature 0 is greedy; sampling needs a
    `key`, and applies `top_k`, then `top_p`. A row that gives an `eos_id` repeats it from then
    on, and the loop ends when every row has.
    """
    tokens = np.asarray(to_host(tokens))
    mask = np.ones(tokens.shape, bool) if mask is None else np.asarray(to_host(mask), bool)
    _check_prompts(model, tokens, mask, max_new_tokens)
    if temperature < 0 or not (top_p is None or 0 < top_p <= 1):
        raise UsageError(
            f"Need temperature >= 0 and 0 < top_p <= 1, not {temperature} and {top_p}."
        )
    check_count("top_k", 1 if top_k is None else top_k)
    if temperature > 0 and key is None:
        raise UsageError("Sampling needs a key: pass key=jax.random.key(0), or temperature=0.")
    sampling = Sampling(None, None, None)
    if temperature > 0:
        sampling = Sampling(np.float32(temperature), top_k, top_p and np.float32(top_p))
    if not max_new_tokens:
        return jnp.zeros((len(tokens), 0), jnp.int32)
    stops: Any = np.array([] if eos_id is None else eos_id, np.int32).reshape(-1)
    model, mesh = eqx.nn.inference_mode(model), mesh_of(model)
    key = shard(jax.random.key(0) if key is None else key, mesh)
    tokens = np.where(mask, tokens, 0).astype(np.int32)
    prompts: tuple[Any, Any] = tokens, mask
    with jax.set_mesh(mesh):
        layers = _unstacked(model.blocks, max_new_tokens)
        return _generate(model, layers, *prompts, max_new_tokens, sampling, stops, key)


def _check_prompts(model: Any, tokens: np.ndarray, mask: np.ndarray, new: int) -> None:
    if not isinstance(model, AbstractDecoder):
        raise UsageError(f"Only GPT2, Llama and Mixtral generate, not {type(model).__name__}.")
    check_count("max_new_tokens", new, 0)
    if tokens.ndim != 2 or mask.shape != tokens.shape:
        raise UsageError(
            f"tokens and mask must have one shape, (batch, time), but have {tokens.shape} and "
            f"{mask.shape}. For a single prompt, pass [tokens]."
        )
    if not mask.size or not mask[:, -1].all() or (mask[:, :-1] > mask[:, 1:]).any():
        raise UsageError("Each prompt needs at least one token, with any padding on the left.")
    vocab, limit, longest = model.config.vocab_size, model.config.max_length, mask.sum(1).max()
    if tokens.dtype.kind not in "iu" or tokens[mask].min() < 0 or tokens[mask].max() >= vocab:
        raise UsageError(f"Tokens must be integers from 0 to {vocab - 1}. Is the tokenizer right?")
    if longest + new > limit:
        raise UsageError(
            f"A prompt of {longest} tokens and {new} new ones exceed the model's context length, "
            f"{limit}. Shorten the prompt, or ask for at most {max(limit - longest, 0)}."
        )


def _choose(logits: Float[Array, "batch vocab"], how: Sampling, key: PRNGKeyArray) -> Array:
    if how.temperature is None:
        return logits.argmax(-1)
    logits = logits / how.temperature
    if how.top_k is not None:
        least = jax.lax.top_k(logits, min(how.top_k, logits.shape[-1]))[0][:, -1:]
        logits = jnp.where(logits >= least, logits, -jnp.inf)
    if how.top_p is not None:
        ranked = -jnp.sort(-logits)
        probabilities = jax.nn.softmax(ranked)
        needed = jnp.cumsum(probabilities, -1) - probabilities < how.top_p
        least = jnp.where(needed, ranked, jnp.inf).min(-1, keepdims=True)
        logits = jnp.where(logits >= least, logits, -jnp.inf)
    return jax.random.categorical(key, logits)


def _unstacked(stack: Stack, count: int) -> list[Any] | None:
    """On a CPU, a scan copies each layer for each token. A long run is worth unrolling."""
    arrays = arrays_in(stack.layers)
    if not on_cpu() or count < 16 or any(isinstance(x, jax.core.Tracer) for x in arrays):
        return None
    if any(shard_shape(x)[0] < len(stack) for x in arrays):  # as under `pipeline`
        return None
    return [with_arrays(stack.layers, list(row)) for row in zip(*map(_views, arrays), strict=True)]


def _views(x: Any) -> list[Any]:
    """`list(x)` for an array on CPUs that is whole along its first axis, sharing its memory."""
    if not isinstance(getattr(x, "sharding", None), NamedSharding):
        return [jax.device_put(row, may_alias=True) for row in np.asarray(x)]
    sharding = x.sharding.update(spec=PartitionSpec(*x.sharding.spec[1:]))
    shards = [np.asarray(shard.data) for shard in x.addressable_shards]
    devices = [shard.device for shard in x.addressable_shards]
    return [
        jax.make_array_from_single_device_arrays(
            x.shape[1:], sharding, jax.device_put(list(rows), devices, may_alias=True)
        )
        for rows in zip(*shards, strict=True)
    ]


@eqx.filter_jit
def _generate(
    model: AbstractDecoder,
    layers: list[Any] | None,
    prompts: Int[Array, "batch time"],
    mask: Bool[Array, "batch time"],
    count: int,
    sampling: Sampling,
    stops: Int[Array, " stops"],
    key: PRNGKeyArray,
) -> Int[Array, "batch count"]:
    size, time = prompts.shape
    mask = jnp.pad(mask, ((0, 0), (0, count)), constant_values=True)

    def advance(tokens: Array, mask: Array, buffers: Any, start: Array) -> tuple[Array, Any]:
        """One row's logits after `tokens`. `start` is shared, so updates need no scatter."""
        positions = default_positions(len(mask), mask, None)
        positions = jax.lax.dynamic_slice_in_dim(positions, start, len(tokens))

        def apply(block: Any, x: Array, key: None, each: Any = None) -> tuple[Array, Any]:
            cache = (
                block.attention.init_cache(len(mask))
                if each is None
                else KVCache(each[0], each[1], start)
            )
            x, cache = block(x, cache=cache, mask=mask, positions=positions)
            return x, (cache.keys, cache.values)

        x = model._embed(model.embedding(tokens), positions, None)
        if buffers is None or layers is None:
            x, buffers = model.blocks.scan(apply, x, each=buffers)
        else:
            buffers = list(buffers)
            for i, block in enumerate(layers):
                x, buffers[i] = apply(block, x, None, buffers[i])
        return model._vocabulary.logits(model.norm(x[-1])), buffers

    def step(carry: tuple[Array, Array, Any]) -> tuple[Array, Array, Any]:
        i, out, buffers = carry
        last = jax.lax.dynamic_slice_in_dim(out, i - 1, 1, axis=1)
        logits, buffers = batched(advance)(last, mask, buffers, time + i - 1)
        new = _choose(logits, sampling, jax.random.fold_in(key, i))
        new = jnp.where(jnp.isin(last[:, 0], stops), last[:, 0], new)
        return i + 1, _fill(out, i, new), buffers

    def unfinished(carry: tuple[Array, Array, Any]) -> Array:
        return (carry[0] < count) & ~jnp.isin(carry[1][:, -1], stops).all()

    logits, buffers = batched(advance)(prompts, mask, None, jnp.int32(0))
    if layers is not None:
        buffers = [tuple(buffer[:, i] for buffer in buffers) for i in range(len(layers))]
    first = _choose(logits, sampling, jax.random.fold_in(key, 0))
    out = _fill(jnp.zeros((size, count), jnp.int32), jnp.int32(0), first)
    return constrain(
        jax.lax.while_loop(unfinished, step, (jnp.int32(1), out, buffers))[1], REPLICATED
    )


def _fill(out: Int[Array, "batch count"], i: Array, new: Int[Array, " batch"]) -> Array:
    """Writes `new` from column `i` to the end, where it stays if the loop stops early."""
    return jnp.where(jnp.arange(out.shape[1])[None, :] >= i, new[:, None].astype(out.dtype), out)
