"""Continuing one text from a model's cache."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int, PyTree

from zoo._base import inherits
from zoo.models import AbstractEncoderDecoder
from zoo.nn import call_cached, call_part, default_positions, has_standard_shape, new_cache


class Place(NamedTuple):
    """Where a text stands."""

    length: Int[Array, ""]  # counting any padding
    position: Int[Array, ""]  # of the next token
    cache: PyTree


class Memory(NamedTuple):
    """An encoder's output."""

    states: Float[Array, "keys dim"]
    mask: Bool[Array, " keys"] | None


class Decoder(NamedTuple):
    """A model, and the part of it that has the cache: its blocks, or else the whole model."""

    model: Any
    blocks: Any  # perhaps unrolled; None for the whole model
    norm: Any
    capacity: int

    @classmethod
    def of(cls, model: Any, capacity: int = 0) -> "Decoder":
        if has_standard_shape(model):
            return cls(model, model.blocks, model.norm, capacity)
        if inherits(model, AbstractEncoderDecoder, "__call__", "decode"):
            return cls(model, model.decoder, model.decoder_norm, capacity)
        return cls(model, None, None, capacity)

    @property
    def cached_part(self) -> Any:
        return self.model if self.blocks is None else self.blocks

    @property
    def per_token_parts(self) -> list[Any]:
        return [] if self.blocks is None else [self.model.embedding, self.norm, self.model.head]

    def start(self, source: Any) -> tuple[Place, Memory | None]:
        memory = None if source is None else Memory(self.model.encode(*source), source.mask)
        cache = new_cache(self.cached_part, self.capacity, memory and memory.states)
        return Place(jnp.int32(0), jnp.int32(0), cache), memory

    def advance(
        self,
        place: Place,
        memory: Memory | None,
        tokens: Int[Array, " time"],
        mask: Bool[Array, " time"] | None = None,
    ) -> tuple[Float[Array, " vocab"], Place]:
        """The logits after `tokens`. Only a text's first tokens may be padding."""
        model, time = self.model, len(tokens)
        positions = place.position + default_positions(time, mask, None)
        if self.blocks is None:
            absent = dict.fromkeys(("mask", "positions", "segment_ids"))
            logits, cache = call_cached(model, tokens, place.cache, **absent)
        else:
            options: dict[str, Any] = {"mask": mask, "positions": positions}
            if memory is not None:
                bias = model.score_bias(place.length + jnp.arange(time), jnp.arange(self.capacity))
                options |= {"memory": memory.states, "memory_mask": memory.mask, "score_bias": bias}
            x = model.embed_rows(call_part(model.embedding, tokens), positions)
            if memory is None:
                options |= model.block_inputs(tokens, x)
            x, cache = call_cached(self.blocks, x, place.cache, **options)
            logits = model.read_out(x[-1:] if self.norm is None else call_part(self.norm, x[-1:]))
        position = jax.lax.convert_element_type(positions[-1] + 1, jnp.int32)
        return logits[-1], Place(place.length + time, position, cache)
