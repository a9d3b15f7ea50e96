"""Generating in a compiled loop, with a cache of keys and values."""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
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

_SHORTEST = 16  # of the sizes that lengths are rounded up to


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


def rounded_up(length: int) -> int:
    """To 16, 32, 64, 128, 192, 256, 384, 512 and so on, so that few lengths are compiled."""
    power = max(1 << (length - 1).bit_length(), _SHORTEST)
    between = power * 3 // 4
    return between if power > 128 and length <= between else power


class _Job(NamedTuple):
    """What stays the same from token to token."""

    model: AbstractLanguageModel
    layers: list[Block] | None  # the model's blocks, if they are to be unrolled
    mask: Bool[Array, "batch capacity"]
    sampling: Sampling


class _Progress(NamedTuple):
    made: Int[Array, ""]
    out: Int[Array, "batch room"]
    buffers: Any  # each layer's keys and values


def generate_cached(
    model: AbstractLanguageModel,
    prompts: Int[np.ndarray, "batch time"],
    mask: Bool[np.ndarray, "batch time"],
    count: int,
    sampling: Sampling,
    callback: Callable[[np.ndarray], Any] | None,
) -> Int[Array, "batch count"]:
    before = rounded_up(prompts.shape[1]) - prompts.shape[1]
    prompts, mask = (np.pad(x, [(0, 0), (before, 0)]) for x in (prompts, mask))
    mask = np.pad(mask, [(0, 0), (0, rounded_up(count))], constant_values=True)
    job = _Job(model, unstack_for_decoding(model.blocks.layers, count), mask, sampling)
    progress = _read_prompts(job, prompts)
    if callback is None:
        return _continue((job, np.array(count)), progress).out[:, :count]
    for i in range(count):
        progress = _continue((job, np.array(i + 1)), progress)
        newest = np.array(progress.out)[:, i]
        callback(newest)
        if np.isin(newest, sampling.stops).all():
            break
    return progress.out[:, :count]


def _advance(job: _Job, tokens: Array, buffers: Any, start: Array) -> tuple[Array, Any]:
    """The logits after `tokens`. Every row has one `start`, so updates need no scatter."""
    model = job.model

    def one_row(tokens: Array, mask: Array, buffers: Any) -> tuple[Array, Any]:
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
        if buffers is None or job.layers is None:
            x, buffers = model.blocks.scan(apply, x, each=buffers)
        else:
            buffers = list(buffers)
            for i, block in enumerate(job.layers):
                x, buffers[i] = apply(block, x, None, buffers[i])
        return model.read_out(call_part(model.norm, x[-1:]))[0], buffers

    return batched(one_row)(tokens, job.mask, buffers)


@eqx.filter_jit
def _read_prompts(job: _Job, prompts: Int[Array, "batch time"]) -> _Progress:
    logits, buffers = _advance(job, prompts, None, jnp.int32(0))
    if job.layers is not None:
        buffers = [tuple(buffer[:, i] for buffer in buffers) for i in range(len(job.layers))]
    blank = jnp.zeros((len(prompts), job.mask.shape[1] - prompts.shape[1]), jnp.int32)
    return _Progress(
        jnp.int32(1), constrain(job.sampling.extend(blank, 0, logits), REPLICATED), buffers
    )


@eqx.filter_jit(donate="all-except-first")
def _continue(job_and_count: tuple[_Job, Int[Array, ""]], progress: _Progress) -> _Progress:
    """Until there are `count` tokens, or every row has stopped."""
    job, count = job_and_count
    time = job.mask.shape[1] - progress.out.shape[1]

    def step(progress: _Progress) -> _Progress:
        made, out, buffers = progress
        logits, buffers = _advance(job, out[:, -1:], buffers, time + made - 1)
        return _Progress(made + 1, job.sampling.extend(out, made, logits), buffers)

    def unfinished(progress: _Progress) -> Array:
        return (progress.made < count) & ~job.sampling.finished(progress.out).all()

    progress = jax.lax.while_loop(unfinished, step, progress)
    return progress._replace(out=constrain(progress.out, REPLICATED))
