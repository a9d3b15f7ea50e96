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

from zoo._errors import UsageError
from zoo._generation.sampling import Sampling
from zoo._inspection import needs
from zoo._parallel.batched import batched

Model = Callable[..., Array]


def call(model: Model, tokens: Int[Array, " time"]) -> Float[Array, "time vocab"]:
    names = ("mask", "positions", "segment_ids", "key")
    return model(tokens, **{name: None for name in names if needs(model, name)})


def vocabulary_size(model: Model, length: int) -> int:
    logits = eqx.filter_eval_shape(call, model, jnp.zeros(length, jnp.int32))
    shape = getattr(logits, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != length:
        raise UsageError(
            f"To generate, a model must map {length} tokens to logits of shape ({length}, vocab), "
            f"but {type(model).__name__} gives {shape or type(logits).__name__}."
        )
    return shape[1]


@eqx.filter_jit
def _logits_after(
    model: Model, texts: Int[Array, "batch time"], lengths: Int[Array, " batch"]
) -> Float[Array, "batch vocab"]:
    return batched(lambda text, length: call(model, text)[length - 1])(texts, lengths)


def _exact_logits(model: Model, texts: Array, lengths: Any) -> Array:
    rows = [
        _logits_after(model, texts[i : i + 1, :length], lengths[i : i + 1])
        for i, length in enumerate(lengths)
    ]
    return jnp.concatenate(rows)


def _ignores_padding(model: Model, texts: Array, lengths: Any) -> bool:
    padded = _logits_after(model, texts, lengths)[:1]
    if isinstance(padded, jax.core.Tracer):
        return False
    exact = _exact_logits(model, texts[:1], lengths[:1])
    return bool(jnp.allclose(padded, exact, rtol=1e-4, atol=1e-4))


def generate_uncached(
    model: Model,
    prompts: Any,
    mask: Any,
    count: int,
    sampling: Sampling,
    callback: Callable[[np.ndarray], Any] | None,
) -> Int[Array, "batch count"]:
    lengths, rows = mask.sum(1), np.arange(len(prompts))
    # A token that the first prompt lacks, so that a model which looks at the padding shows it.
    unused = np.setdiff1d(np.arange(prompts.max() + 1), prompts[0][mask[0]])
    start = np.full((len(prompts), lengths.max() + count), unused[0] if len(unused) else 0)
    for row, length in enumerate(lengths):
        start[row, :length] = prompts[row, -length:]
    texts, out = jnp.asarray(start[:, :-1], jnp.int32), jnp.zeros((len(prompts), count), jnp.int32)
    logits_after = _logits_after if _ignores_padding(model, texts, lengths) else _exact_logits
    for i in range(count):
        out = sampling.extend(out, i, logits_after(model, texts, lengths + i))
        if callback is not None:
            callback(np.array(out)[:, i])
        if not isinstance(out, jax.core.Tracer) and sampling.finished(out).all():
            break
        texts = texts.at[rows, lengths + i].set(out[:, i], mode="drop")
    return out
