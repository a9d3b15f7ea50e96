"""Generating in a compiled loop, with a cache of keys and values."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int, PyTree

from zoo._generation.blocks import can_keep_caches, laid_out_for, through, unrolled
from zoo._generation.request import Request, Source
from zoo._generation.sampling import Callback, Sampling
from zoo._inspection import inherits
from zoo._parallel.batched import batched
from zoo._sharding.constraints import constrain
from zoo._sharding.split import REPLICATED
from zoo.models import AbstractEncoderDecoder
from zoo.nn import Block, KVCache
from zoo.nn._language_model import has_standard_shape
from zoo.nn._parts import call_part, is_tokenwise
from zoo.nn._positions import default_positions

_SHORTEST = 16  # of the sizes that lengths are rounded up to


def _decoder_of(model: Any) -> tuple[Any, Any]:
    """The causal blocks, and the norm after them."""
    if isinstance(model, AbstractEncoderDecoder):
        return model.decoder, model.decoder_norm
    return model.blocks, model.norm


def can_cache(model: Any) -> bool:
    """Whether a model's logits come from its parts just as the loop here computes them."""
    if not has_standard_shape(model) and not inherits(
        model, AbstractEncoderDecoder, "__call__", "decode"
    ):
        return False
    blocks, norm = _decoder_of(model)
    return can_keep_caches(blocks) and all(map(is_tokenwise, (model.embedding, norm, model.head)))


def rounded_up(length: int) -> int:
    """To 16, 32, 64, 128, 192, 256, 384, 512 and so on, so that few lengths are compiled."""
    power = max(1 << (length - 1).bit_length(), _SHORTEST)
    between = power * 3 // 4
    return between if power > 128 and length <= between else power


class _Job(NamedTuple):
    """What stays the same from token to token."""

    model: Any
    blocks: Any  # its decoder's, perhaps unrolled
    mask: Any  # (batch, capacity)
    sampling: Sampling
    memory_mask: Any
    memories: PyTree = None  # each block's keys and values of the encoder's output


class _Progress(NamedTuple):
    made: Int[Array, ""]
    out: Int[Array, "batch room"]
    buffers: PyTree  # each block's own keys and values


def generate_cached(
    model: Any, request: Request, sampling: Sampling, callback: Callback | None
) -> Int[Array, "batch count"]:
    prompts, mask, count, source = request
    before = rounded_up(prompts.shape[1]) - prompts.shape[1]
    prompts, mask = (np.pad(x, [(0, 0), (before, 0)]) for x in (prompts, mask))
    mask = np.pad(mask, [(0, 0), (0, rounded_up(count))], constant_values=True)
    inputs, memory_mask = _rounded_source(source, model.config.max_length)
    job = _Job(model, unrolled(_decoder_of(model)[0], count), mask, sampling, memory_mask)
    progress, memories = _read_prompts(job, prompts, inputs)
    job = job._replace(memories=memories)
    if callback is None:
        return _continue((job, np.array(count)), progress).out[:, :count]
    for i in range(count):
        progress = _continue((job, np.array(i + 1)), progress)
        newest = np.array(progress.out)[:, i]
        callback(newest)
        if np.isin(newest, sampling.stops).all():
            break
    return progress.out[:, :count]


def _rounded_source(source: Source | None, limit: int | None) -> Source:
    if source is None or source.mask is None:
        return source or Source(None, None)
    length = source.mask.shape[1]
    after = max(min(rounded_up(length), limit or rounded_up(length)) - length, 0)
    return Source(*(np.pad(x, [(0, 0), (0, after)]) for x in source))


def _advance(job: _Job, tokens: Array, buffers: PyTree, start: Array) -> tuple[Array, PyTree]:
    """The logits after `tokens`. Every row has one `start`, so updates need no scatter."""
    model, norm = job.model, _decoder_of(job.model)[1]

    def one_row(
        tokens: Array, mask: Array, buffers: PyTree, memories: PyTree, memory_mask: Any
    ) -> tuple[Array, PyTree]:
        positions = default_positions(len(mask), mask, None)
        positions = jax.lax.dynamic_slice_in_dim(positions, start, len(tokens))
        options: dict[str, Any] = {"mask": mask, "positions": positions}
        if isinstance(model, AbstractEncoderDecoder):
            bias = model.score_bias(start + jnp.arange(len(tokens)), jnp.arange(len(mask)))
            options |= {"score_bias": bias, "memory_mask": memory_mask}

        def apply(
            block: Block, x: Array, own: Any, memory: Any, **options: Any
        ) -> tuple[Array, PyTree]:
            cache = (
                block.attention.init_cache(len(mask))
                if own is None
                else KVCache(own[0], own[1], start)
            )
            x, cache = block(x, cache=cache, memory=memory, **options)
            return x, (cache.keys, cache.values)

        x = model.embed_rows(call_part(model.embedding, tokens), positions)
        x, buffers = through(job.blocks, apply, x, buffers, memories, **options)
        return model.read_out(x[-1:] if norm is None else call_part(norm, x[-1:]))[0], buffers

    return batched(one_row)(tokens, job.mask, buffers, job.memories, job.memory_mask)


def _memories(model: AbstractEncoderDecoder, inputs: Array, mask: Any) -> PyTree:
    def project(block: Block, memory: Array) -> tuple[Array, KVCache]:
        return memory, block.cross_attention.cache_for(memory)

    return through(model.decoder, project, model.encode(inputs, mask))[1]


@eqx.filter_jit
def _read_prompts(job: _Job, prompts: Any, inputs: Any) -> tuple[_Progress, PyTree]:
    """Through the stacks as they are, which compile faster than unrolled ones."""
    stacked, memories = _decoder_of(job.model)[0], None
    if inputs is not None:
        memories = batched(lambda *source: _memories(job.model, *source))(inputs, job.memory_mask)
    first = job._replace(blocks=stacked, memories=memories)
    logits, buffers = _advance(first, prompts, None, jnp.int32(0))
    blank = jnp.zeros((len(prompts), job.mask.shape[1] - prompts.shape[1]), jnp.int32)
    out = constrain(job.sampling.extend(blank, 0, logits), REPLICATED)
    progress = _Progress(jnp.int32(1), out, laid_out_for(job.blocks, stacked, buffers))
    return progress, None if memories is None else laid_out_for(job.blocks, stacked, memories)


@eqx.filter_jit(donate="all-except-first")
def _continue(job_and_count: tuple[_Job, Any], progress: _Progress) -> _Progress:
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
