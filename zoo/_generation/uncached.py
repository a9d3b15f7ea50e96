"""Generating with any model, by calling it on the whole text for each token.

Each length of text compiles again. A causal model cannot tell what follows a token, so its text
is padded on the right to one length. Whether a model is such a one is tried on the prompts.
"""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from zoo._base import UsageError
from zoo._generation.cached import Callback
from zoo._generation.request import Request, logits_of
from zoo._generation.searches import Found, Search
from zoo._parallel import batched

Model = Callable[..., Array]


@eqx.filter_jit
def _logits_after(
    model: Model, texts: Int[Array, "batch time"], lengths: Any, source: Any
) -> Float[Array, "batch vocab"]:
    def one(text: Array, length: Array, source: Any) -> Array:
        return logits_of(model, text, source)[length - 1]

    return batched(one)(texts, lengths, source)


def _exact_logits(model: Model, texts: Array, lengths: Any, source: Any) -> Array:
    def of_row(i: int) -> Array:
        text, length, own = jax.tree.map(lambda x: x[i : i + 1], (texts, lengths, source))
        return _logits_after(model, text[:, : lengths[i]], length, own)

    return jnp.concatenate([of_row(i) for i in range(len(lengths))])


def _ignores_padding(model: Model, texts: Array, lengths: Any, source: Any) -> bool:
    padded = _logits_after(model, texts, lengths, source)[:1]
    if isinstance(padded, jax.core.Tracer):
        return False
    exact = _exact_logits(model, texts, lengths[:1], source)
    return bool(jnp.allclose(padded, exact, rtol=1e-4, atol=1e-4))


@eqx.filter_jit
def _extend(search: Search, found: Found, logits: Float[Array, "rows vocab"]) -> Found:
    return search.extend(found, logits)


def generate_uncached(
    model: Model, request: Request, search: Search, count: int, callback: Callback | None
) -> Int[Array, "batch count"]:
    if request.lengths is None:
        raise UsageError(
            f"{type(model).__name__} has no cache to generate from, so each prompt's length must "
            "be known. Inside jit, give a mask that is a NumPy array, or none."
        )
    of_beams = np.repeat(np.arange(len(request.prompts)), search.beams)
    prompts, lengths, source = jax.tree.map(
        lambda x: x[of_beams], (request.prompts, request.lengths, request.source)
    )
    width, places = prompts.shape[1], np.arange(lengths.max() + count - 1)[None]
    # Each row moves to the left by its padding.
    order = np.minimum(places + (width - lengths)[:, None], width + count - 1)
    filler = 0
    if isinstance(prompts, np.ndarray):  # a token that shows up a model which looks at the padding
        unused = np.setdiff1d(np.arange(prompts.max() + 1), prompts[0, -lengths[0] :])
        filler = unused[0] if len(unused) else 0

    def texts_of(found: Found, made: int) -> Array:
        texts = jnp.take_along_axis(jnp.concatenate([prompts, found.out], 1), order, 1)
        return jnp.where(places < (lengths + made)[:, None], texts, filler).astype(jnp.int32)

    found = search.start(len(request.prompts), count)
    is_causal = _ignores_padding(model, texts_of(found, 0), lengths, source)
    logits_after = _logits_after if is_causal else _exact_logits
    for i in range(count):
        found = _extend(search, found, logits_after(model, texts_of(found, i), lengths + i, source))
        if callback is not None:
            callback(np.array(found.out)[:, i])
        if not isinstance(found.is_done, jax.core.Tracer) and found.is_done.all():
            break
    return search.result(found)
