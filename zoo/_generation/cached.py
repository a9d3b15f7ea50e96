"""Generating in a compiled loop, with whatever cache the model keeps."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from zoo._base import UsageError, power_of_two
from zoo._generation.decoding import Decoder, Memory, Place
from zoo._generation.request import Request, Source
from zoo._generation.route import has_only_our_caches
from zoo._generation.rows import Rows, differs_by_row, map_rows
from zoo._generation.searches import Found, Search, taken
from zoo._generation.unrolling import unrolled, unrolled_cache
from zoo._parallel import batched
from zoo._sharding import REPLICATED, constrain
from zoo.nn import layers_in

Callback = Callable[[Int[np.ndarray, " batch"]], Any]

_SHORTEST = 16  # of the sizes that lengths are rounded up to


def rounded_up(length: int) -> int:
    """To 16, 32, 64, 128, 192, 256, 384, 512 and so on, so that few lengths are compiled."""
    power = max(power_of_two(length), _SHORTEST)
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
    search: Search


class _Progress(NamedTuple):
    found: Found
    places: Rows
    of_beams: Place | None  # the arrays of `places` that differ between a row's beams


def generate_cached(
    model: object, request: Request, search: Search, count: int, callback: Callback | None
) -> Int[Array, "batch count"]:
    width, room = rounded_up(request.prompts.shape[1]), rounded_up(count)
    stacked = Decoder.of(model, capacity=width + room)
    decoder = stacked._replace(blocks=unrolled(stacked.blocks, count))
    read_all = _read_with_padding if has_only_our_caches(stacked) else _read_without_padding
    read = read_all(stacked, decoder, request)
    prompts = _padded(search.rules.prompts, width - request.prompts.shape[1], 0, -1)
    job = _Job(decoder, read.memory, search._replace(rules=search.rules._replace(prompts=prompts)))
    progress = _Progress(_first_tokens(job.search, read.logits, room), read.places, None)
    if search.beams > 1:
        progress = _with_beams(job, progress)
    # Each of these counts of tokens is reached by reading the whole text again.
    rereadings = _rereadings(stacked, request, count)
    stops = sorted({*rereadings, count}) if callback is None else range(1, count + 1)
    for made in stops:
        if made in rereadings:
            progress = _continue((job, np.array(made - 1)), progress)
            progress = _read_again(stacked, job, progress, made - 1)
        progress = _continue((job, np.array(made)), progress)
        if callback is not None:
            callback(np.array(progress.found.out)[:, made - 1])
            if np.all(progress.found.is_done):
                break
    return search.result(progress.found)[:, :count]


def _rereadings(decoder: Decoder, request: Request, count: int) -> set[int]:
    """LongRoPE rotates all of a text otherwise once it passes a length, so its cache is stale."""
    limits = {getattr(layer, "_changes_after", None) for layer in layers_in(decoder.cached_part)}
    found = set()
    for limit in filter(None, limits):
        if request.lengths is not None:
            found |= {int(limit + 2 - length) for length in request.lengths}
        elif request.prompts.shape[1] + count > limit + 1:
            raise UsageError(
                f"This model reads its text again after {limit} tokens, so each prompt's length "
                "must be known. Inside jit, give a mask that is a NumPy array, or none."
            )
    return {made for made in found if 1 < made <= count}


@eqx.filter_jit
def _read_again(stacked: Decoder, job: _Job, progress: _Progress, made: int) -> _Progress:
    """Chooses the next tokens, with new caches of the prompts and the `made` tokens so far."""
    found, prompts = progress.found, job.search.rules.prompts

    def read(prompt: Array, new: Array) -> tuple[Array, Place]:
        text = jnp.concatenate([prompt, new])
        logits, place = stacked.advance(stacked.start(None)[0], None, text.clip(0), text >= 0)
        cache = unrolled_cache(job.decoder.blocks, stacked.blocks, place.cache)
        return logits, place._replace(cache=cache)

    new = found.out[:, :made].reshape(-1, job.search.beams, made)
    logits, places = batched(jax.vmap(read, (None, 0)))(prompts, new)
    after = job.search.extend(found, logits.reshape(len(found.out), -1))
    after = jax.tree.map(functools.partial(jnp.where, found.is_done.all()), found, after)
    nothing = jax.tree.map(lambda _: None, places)
    if (parents := after.parents) is None:
        return _Progress(after, Rows(jax.tree.map(lambda x: x[:, 0], places), nothing), None)
    return _Progress(
        after, Rows(nothing, nothing), jax.tree.map(lambda x: taken(x, parents), places)
    )


def _padded(x: Any, before: int, after: int, value: int = 0) -> Any:
    """On the host if it can be, where a new length compiles nothing."""
    pad = np.pad if isinstance(x, np.ndarray) else jnp.pad
    return pad(x, [(0, 0), (before, after)], constant_values=value)


def _read_with_padding(stacked: Decoder, decoder: Decoder, request: Request) -> _Read:
    before = rounded_up(request.prompts.shape[1]) - request.prompts.shape[1]
    prompts, mask = (_padded(x, before, 0) for x in (request.prompts, request.mask))
    source = request.source
    if source is not None and source.mask is not None:
        length, limit = source.mask.shape[1], stacked.model.config.max_length
        after = max(min(rounded_up(length), limit or rounded_up(length)) - length, 0)
        source = Source(*(_padded(x, 0, after) for x in source))
    return _read_prompts(stacked, decoder, prompts, mask, source, True)


def _read_without_padding(stacked: Decoder, decoder: Decoder, request: Request) -> _Read:
    """Padding would enter the cache of a layer that pays no heed to the mask."""
    prompts, lengths, source = request.prompts, request.lengths, request.source
    if lengths is None:
        return _read_token_by_token(stacked, decoder, prompts, request.mask, source)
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


def _read_token_by_token(
    stacked: Decoder, decoder: Decoder, prompts: Any, mask: Any, source: Source | None
) -> _Read:
    """For prompts whose lengths are traced. What a token of padding does to a cache is undone."""

    def read_row(prompt: Array, mask: Array, source: Source | None) -> tuple[tuple, Rows]:
        place, memory = stacked.start(source)

        def step(before: Place, token: tuple[Array, Array]) -> tuple[Place, None]:
            after = stacked.advance(before, memory, token[0][None])[1]
            return jax.tree.map(lambda new, old: jnp.where(token[1], new, old), after, before), None

        place, _ = jax.lax.scan(step, place, (prompt[:-1], mask[:-1]))
        logits, place = stacked.advance(place, memory, prompt[-1:])
        place = place._replace(cache=unrolled_cache(decoder.blocks, stacked.blocks, place.cache))
        return (logits, memory), Rows(*eqx.partition(place, True))

    (logits, memory), places = map_rows(read_row, prompts, mask, source)
    return _Read(logits, memory, places)


@eqx.filter_jit
def _first_tokens(search: Search, logits: Float[Array, "batch vocab"], room: int) -> Found:
    found = search.extend(search.start(len(logits), room), jnp.repeat(logits, search.beams, 0))
    return _replicated(found)


def _replicated(found: Found) -> Found:
    return jax.tree.map(lambda x: constrain(x, REPLICATED), found)


@eqx.filter_jit
def _with_beams(job: _Job, progress: _Progress) -> _Progress:
    """A row's beams share whatever no token changes, such as the keys of an encoder's output."""

    def of_row(own: Place, memory: Memory | None, tokens: Array) -> tuple[Place, Rows]:
        before = progress.places._replace(own=own)

        def of_beam(token: Array) -> Rows:
            def step(place: Place) -> Place:
                return job.decoder.advance(place, memory, token[None])[1]

            return Rows(*eqx.partition(before.tree(), differs_by_row(before.tree(), step, token)))

        beams = jax.vmap(of_beam, out_axes=Rows(0, None))(tokens)
        is_left = jax.tree.map(lambda x: x is None, beams.own, is_leaf=lambda x: x is None)
        return beams.own, Rows(*(eqx.filter(half, is_left) for half in before))

    tokens = progress.found.newest.reshape(-1, job.search.beams)
    of_beams, places = map_rows(of_row, progress.places.own, job.memory, tokens)
    return _Progress(progress.found, places, of_beams)


def _advance(job: _Job, progress: _Progress) -> _Progress:
    found, places, of_beams = progress

    def advance_row(own: Place, memory: Memory | None, token: Array) -> tuple[Array, Rows]:
        before = places._replace(own=own)
        logits, place = job.decoder.advance(before.tree(), memory, token[None])
        return logits, before.replaced(place)

    def advance_beams(
        own: Place, memory: Memory | None, tokens: Array, of_beams: Place
    ) -> tuple[tuple[Array, Place], Rows]:
        before = places._replace(own=own)

        def advance_beam(of_beam: Place, token: Array) -> tuple[Array, Rows]:
            halves = Rows(of_beam, before.tree())
            logits, place = job.decoder.advance(halves.tree(), memory, token[None])
            return logits, halves.replaced(place)

        logits, after = jax.vmap(advance_beam, out_axes=(0, Rows(0, None)))(of_beams, tokens)
        return (logits, after.own), before.replaced(after.shared)

    if found.parents is None:
        logits, places = map_rows(advance_row, places.own, job.memory, found.newest)
    else:
        beams = found.newest.reshape(found.parents.shape), of_beams
        (logits, of_beams), places = map_rows(advance_beams, places.own, job.memory, *beams)
    found = job.search.extend(found, logits.reshape(len(found.out), -1))
    # One row's beams lie on the same devices, so no cache moves between them.
    if (parents := found.parents) is not None:
        of_beams = jax.tree.map(lambda x: taken(x, parents), of_beams)
    return _Progress(found, places, of_beams)


@eqx.filter_jit(donate="all-except-first")
def _continue(job_and_count: tuple[_Job, np.ndarray], progress: _Progress) -> _Progress:
    """Until there are `count` tokens, or every row has ended."""
    job, count = job_and_count

    def unfinished(progress: _Progress) -> Array:
        return (progress.found.made < count) & ~progress.found.is_done.all()

    progress = jax.lax.while_loop(unfinished, functools.partial(_advance, job), progress)
    return progress._replace(found=_replicated(progress.found))
