"""Whether a model can generate from its cache."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int

from zoo._base import plain_class, warn
from zoo._generation.decoding import Decoder
from zoo._generation.request import Request, Source, logits_of
from zoo._kernels import widened
from zoo._parallel import batched
from zoo._sharding import arrays_in, is_tracing
from zoo.nn import has_cache, has_our_cache, has_own_cache, is_tokenwise, layers_in, why_uncached

_MOST_SINGLE_TOKENS = 64  # of a trial


def has_only_our_caches(decoder: Decoder) -> bool:
    return all(map(has_our_cache, filter(has_cache, layers_in(decoder.cached_part))))


def can_cache(model: Any, request: Request, count: int) -> bool:
    """A user who wrote a cache is told why it is not used."""
    decoder = Decoder.of(model)
    reason = _obstacle(decoder, request, count)
    own = [layer for layer in layers_in(decoder.cached_part) if has_own_cache(layer)]
    if reason and own:
        warn(
            f"The cache of {type(own[0]).__name__} is not used, so each token takes a pass over "
            f"the whole text. {reason}",
            stacklevel=4,
        )
    return reason is None


def _obstacle(decoder: Decoder, request: Request, count: int) -> str | None:
    if decoder.blocks is None and (not has_cache(decoder.model) or request.source is not None):
        return "The model has a call of its own."
    for part in decoder.per_token_parts:
        if not is_tokenwise(part):
            return f"{type(part).__name__} does not say that it is `tokenwise`."
    if reason := why_uncached(decoder.cached_part):
        return reason
    return None if has_only_our_caches(decoder) else _failed_trial(decoder, request, count)


def _failed_trial(decoder: Decoder, request: Request, count: int) -> str | None:
    """A subclass inherits `init_cache`, whatever its call does. So a user's code is tried first."""
    # As long as the text will be, since a layer may look far back, or change with the position.
    length = count + int(
        request.mask.shape[1] if request.lengths is None else request.lengths.max()
    )
    text = np.random.default_rng(0).integers(0, request.vocab_size, (1, length), np.int32)
    source = jax.tree.map(lambda x: x[:1], request.source)
    try:
        cached, plain = _both_ways(decoder._replace(capacity=length), text, source)
    except Exception as error:  # the user's code may raise anything
        return f"With it, the call raises {type(error).__name__}: {error}"
    if is_tracing(decoder.model):  # there are no values to compare
        heirs = [x for x in layers_in(decoder.cached_part) if _inherits_its_cache(x)]
        return "Inside jit, an inherited cache cannot be tried out." if heirs else None
    floats = [x for x in arrays_in(decoder.model) if jnp.issubdtype(x.dtype, jnp.floating)]
    tolerance = max([1e-3, *(64 * float(jnp.finfo(x.dtype).eps) for x in floats)])
    found, expected = (np.asarray(jax.nn.softmax(widened(x))) for x in (cached, plain))
    if np.allclose(found, expected, rtol=tolerance, atol=1e-9):
        return None
    return f"On {length} tokens, it gives other logits than the plain call."


def _inherits_its_cache(layer: Any) -> bool:
    """Whether its call was written later than its `init_cache`, and perhaps without it in mind."""
    names = [vars(cls).keys() & {"__call__", "init_cache"} for cls in plain_class(layer).__mro__]
    return has_cache(layer) and next(filter(None, names), None) == {"__call__"}


@eqx.filter_jit
def _both_ways(
    decoder: Decoder, texts: Int[np.ndarray, "1 time"], source: Source | None
) -> tuple[Array, Array]:
    """The logits after each of the last few tokens."""

    def of_text(text: Array, source: Source | None) -> tuple[Array, Array]:
        first = max(len(text) - _MOST_SINGLE_TOKENS, min(len(text) // 2, 4), 1)
        place, memory = decoder.start(source)
        logits, place = decoder.advance(place, memory, text[:first])

        def step(place: Any, token: Array) -> tuple[Any, Array]:
            return decoder.advance(place, memory, token[None])[::-1]

        cached = jnp.concatenate([logits[None], jax.lax.scan(step, place, text[first:])[1]])
        return cached, logits_of(decoder.model, text, source)[first - 1 :]

    # An accelerator's default products are too rough to tell a fault from rounding.
    with jax.default_matmul_precision("highest"):
        return batched(of_text)(texts, source)
