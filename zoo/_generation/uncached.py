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

from zoo._generation.request import Request, logits_of
from zoo._generation.sampling import Callback, Sampling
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


def generate_uncached(
    model: Model, request: Request, sampling: Sampling, callback: Callback | None
) -> Int[Array, "batch count"]:
    prompts, mask, count, source, _ = request
    lengths, rows = mask.sum(1), np.arange(len(prompts))
    # A token that the first prompt lacks, so that a model which looks at the padding shows it.
    unused = np.setdiff1d(np.arange(prompts.max() + 1), prompts[0][mask[0]])
    start = np.full((len(prompts), lengths.max() + count), unused[0] if len(unused) else 0)
    for row, length in enumerate(lengths):
        start[row, :length] = prompts[row, -length:]
    texts, out = jnp.asarray(start[:, :-1], jnp.int32), jnp.zeros((len(prompts), count), jnp.int32)
    logits_after = (
        _logits_after if _ignores_padding(model, texts, lengths, source) else _exact_logits
    )
    for i in range(count):
        out = sampling.extend(out, i, logits_after(model, texts, lengths + i, source))
        if callback is not None:
            callback(np.array(out)[:, i])
        if not isinstance(out, jax.core.Tracer) and sampling.finished(out).all():
            break
        texts = texts.at[rows, lengths + i].set(out[:, i], mode="drop")
    return out
