"""Generating in a compiled loop, with whatever cache the model keeps."""

from typing import NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from zoo._generation.decoding import Decoder, Memory, Place
from zoo._generation.request import Request, Source
from zoo._generation.route import has_only_our_caches
from zoo._generation.rows import Rows, differs_by_row, map_rows
from zoo._generation.sampling import Callback, Sampling
from zoo._generation.unrolling import unrolled, unrolled_cache
from zoo._sharding import REPLICATED, constrain

_SHORTEST = 16  # of the sizes that lengths are rounded up to


def rounded_up(length: int) -> int:
    """To 16, 32, 64, 128, 192, 256, 384, 512 and so on, so that few lengths are compiled."""
    power = max(1 << (length - 1).bit_length(), _SHORTEST)
    between = power * 3 // 4
    return between if power > 128 and length <= between else power


class _Read(NamedTuple):
    """What the prompts have left."""

    logits: Float[Array, "batch vocab"]
    memory: Memory | None
    places: Rows


class _Job(NamedTuple):
    """What stays the same from token to token."""

    decoder: Decoder
    memory: Memory | None
    sampling: Sampling


class _Progress(NamedTuple):
    made: Int[Array, ""]
    out: Int[Array, "batch room"]
    places: Rows


def generate_cached(
    model: object, request: Request, sampling: Sampling, callback: Callback | None
) -> Int[Array, "batch count"]:
    count, room = request.new_tokens, rounded_up(request.new_tokens)
    stacked = Decoder.of(model, capacity=rounded_up(request.prompts.shape[1]) + room)
    decoder = stacked._replace(blocks=unrolled(stacked.blocks, count))
    read_all = _read_with_padding if has_only_our_caches(stacked) else _read_without_padding
    read = read_all(stacked, decoder, request)
    job = _Job(decoder, read.memory, sampling)
    progress = _Progress(jnp.int32(1), _first_tokens(sampling, read.logits, room), read.places)
    if callback is None:
        return _continue((job, np.array(count)), progress).out[:, :count]
    for i in range(count):
        progress = _continue((job, np.array(i + 1)), progress)
        newest = np.array(progress.out)[:, i]
        callback(newest)
        if np.isin(newest, sampling.stops).all():
            break
    return progress.out[:, :count]


def _read_with_padding(stacked: Decoder, decoder: Decoder, request: Request) -> _Read:
    before = rounded_up(request.prompts.shape[1]) - request.prompts.shape[1]
    prompts, mask = (np.pad(x, [(0, 0), (before, 0)]) for x in (request.prompts, request.mask))
    source = request.source
    if source is not None and source.mask is not None:
        length, limit = source.mask.shape[1], stacked.model.config.max_length
        after = max(min(rounded_up(length), limit or rounded_up(length)) - length, 0)
        source = Source(*(np.pad(x, [(0, 0), (0, after)]) for x in source))
    return _read_prompts(stacked, decoder, prompts, mask, source, True)


def _read_without_padding(stacked: Decoder, decoder: Decoder, request: Request) -> _Read:
    """Padding would enter the cache of a layer that pays no heed to the mask."""
    prompts, lengths, source = request.prompts, request.mask.sum(1), request.source
    if len(set(lengths)) == 1:
        return _read_prompts(stacked, decoder, prompts[:, -lengths[0] :], None, source, True)

    def read_row(i: int) -> _Read:
        prompt, own_source = jax.tree.map(lambda x: x[i : i + 1], (prompts, source))
        return _read_prompts(stacked, decoder, prompt[:, -lengths[i] :], None, own_source, False)

    return jax.tree.map(lambda *rows: jnp.concatenate(rows), *map(read_row, range(len(prompts))))


@eqx.filter_jit
def _read_prompts(
    stacked: Decoder,
    decoder: Decoder,
    prompts: Int[np.ndarray, "batch time"],
    mask: Bool[np.ndarray, "batch time"] | None,
    source: Source | None,
    is_whole_batch: bool,
) -> _Read:
    """Through the stacks as they are, which compile faster. The caches are for `decoder`."""

    def for_decoding(half: Place) -> Place:
        return half._replace(cache=unrolled_cache(decoder.blocks, stacked.blocks, half.cache))

    def read_row(prompt: Array, mask: Array | None, source: Source | None) -> tuple[tuple, Rows]:
        place, memory = stacked.start(source)
        logits, place = stacked.advance(place, memory, prompt, mask)

        def step(place: Place) -> Place:
            return stacked.advance(place, memory, prompt[-1:])[1]

        is_own = differs_by_row(place, step, prompt) if is_whole_batch else True
        return (logits, memory), Rows(*map(for_decoding, eqx.partition(place, is_own)))

    (logits, memory), places = map_rows(read_row, prompts, mask, source)
    return _Read(logits, memory, places)


@eqx.filter_jit
def _first_tokens(
    sampling: Sampling, logits: Float[Array, "batch vocab"], room: int
) -> Int[Array, "batch room"]:
    blank = jnp.zeros((len(logits), room), jnp.int32)
    return constrain(sampling.extend(blank, 0, logits), REPLICATED)


@eqx.filter_jit(donate="all-except-first")
def _continue(job_and_count: tuple[_Job, np.ndarray], progress: _Progress) -> _Progress:
    """Until there are `count` tokens, or every row has stopped."""
    job, count = job_and_count

    def step(progress: _Progress) -> _Progress:
        made, out, places = progress

        def advance_row(own: Place, memory: Memory | None, token: Array) -> tuple[Array, Rows]:
            before = places._replace(own=own)
            logits, place = job.decoder.advance(before.tree(), memory, token)
            return logits, before.replaced(place)

        logits, places = map_rows(advance_row, places.own, job.memory, out[:, -1:])
        return _Progress(made + 1, job.sampling.extend(out, made, logits), places)

    def unfinished(progress: _Progress) -> Array:
        return (progress.made < count) & ~job.sampling.finished(progress.out).all()

    progress = jax.lax.while_loop(unfinished, step, progress)
    return progress._replace(out=constrain(progress.out, REPLICATED))
