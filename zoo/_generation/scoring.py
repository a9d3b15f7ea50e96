"""How likely a language model finds given tokens."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Float, Int, PRNGKeyArray

from zoo._base import UsageError
from zoo._generation.generating import on_its_mesh
from zoo._generation.request import in_vocabulary, limits_of
from zoo._sharding import is_tracing, to_host
from zoo.losses import losses_of_tokens


def log_probabilities(
    model: Any,
    tokens: Int[ArrayLike, "batch time"],
    mask: Bool[ArrayLike, "batch time"] | None = None,
    *,
    segment_ids: Int[ArrayLike, "batch time"] | None = None,
    key: PRNGKeyArray | None = None,
) -> Float[Array, "batch time-1"]:
    """Of each next token; 0 where it, or the one before it, is padding.

    It works inside `jit` and `grad`. Of an `AbstractLanguageModel`, only a chunk of the logits is
    held at a time, and a split vocabulary stays split.

    Args:
        model: any callable from one sequence of tokens to its logits.
        tokens: the texts, padded on either side.
        mask: False at the padding.
        segment_ids: for packed texts. The first token of each has 0 too.
        key: for dropout. Without one, the model is put into inference mode.
    """
    model = eqx.nn.inference_mode(model) if key is None else model
    given = {"tokens": tokens, "mask": mask, "segment_ids": segment_ids}
    batch: dict[str, Any] = {name: _as_array(x) for name, x in given.items() if x is not None}
    if {x.shape for x in batch.values()} != {batch["tokens"].shape} or batch["tokens"].ndim != 2:
        raise UsageError(
            "tokens and their mask must have one shape, (batch, time), but have "
            f"{[x.shape for x in batch.values()]}. For a single text, pass [tokens]."
        )
    if not is_tracing(batch):
        batch = to_host(batch)
        is_read = batch.get("mask", np.ones(batch["tokens"].shape)).astype(bool)
        vocab_size, _ = limits_of(model, is_read.shape[1])
        batch["tokens"] = in_vocabulary(batch["tokens"], is_read, vocab_size)
    with on_its_mesh(model):
        return _scored(model, batch, key)


def _as_array(rows: Any) -> Any:
    try:
        return rows if eqx.is_array(rows) else np.array(rows)
    except ValueError as error:
        raise UsageError(
            "The texts have different lengths. Pad them to one, with any token, and pass a mask "
            "that is False at the padding."
        ) from error


@eqx.filter_jit
def _scored(model: Any, batch: dict[str, Array], key: PRNGKeyArray | None) -> Array:
    return 0 - losses_of_tokens(model, jax.tree.map(jnp.asarray, batch), key)[:, :-1]
