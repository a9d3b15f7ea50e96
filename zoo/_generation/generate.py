"""Checking a request to generate, and choosing its route."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from zoo._errors import UsageError, check_count
from zoo._generation.cached import can_cache, generate_cached
from zoo._generation.sampling import Sampling
from zoo._generation.uncached import generate_uncached, vocabulary_size
from zoo._sharding.placement import is_tracing, mesh_of, shard, to_host
from zoo.models import AbstractLanguageModel
from zoo.models._extras import Extras
from zoo.models._registry import family_of


def generate(
    model: Callable[..., Array],
    tokens: Int[ArrayLike, "batch time"] | Sequence[Sequence[int]],
    max_new_tokens: int = 32,
    mask: Bool[ArrayLike, "batch time"] | None = None,
    temperature: float = 0.0,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_id: int | Sequence[int] | None = None,
    key: PRNGKeyArray | None = None,
    *,
    callback: Callable[[Int[np.ndarray, " batch"]], Any] | None = None,
) -> Int[Array, "batch max_new_tokens"]:
    """Continues each prompt, on the mesh that the model's weights are on.

    Args:
        model: any callable from one sequence of tokens to its logits. An `AbstractLanguageModel`
            of zoo's layers runs in one compiled loop with a cache. Any other is called on the
            whole text for each new token.
        tokens: the prompts, as lists of any lengths, or as an array that is padded on the left.
        max_new_tokens: how many tokens to add to each.
        mask: False at the padding.
        temperature: 0 is greedy. Above that, logits are divided by it, and tokens are sampled.
        top_k: samples only among this many of the likeliest tokens.
        top_p: then only among the fewest whose probabilities add up to this.
        eos_id: one token or several. A row that gives one repeats it from then on, and the loop
            ends when every row has.
        key: for sampling.
        callback: gets each row's newest token, as soon as there is one.

    Returns:
        The new tokens, without the prompts.
    """
    tokens, mask = _padded(to_host(tokens), to_host(mask))
    _check_prompts(model, tokens, mask, max_new_tokens)
    if temperature < 0 or not (top_p is None or 0 < top_p <= 1):
        raise UsageError(
            f"Need temperature >= 0 and 0 < top_p <= 1, not {temperature} and {top_p}."
        )
    check_count("top_k", 1 if top_k is None else top_k)
    if temperature > 0 and key is None:
        raise UsageError("Sampling needs a key: pass key=jax.random.key(0), or temperature=0.")
    if callback is not None and is_tracing(model):
        raise UsageError("A callback needs each token's value. Call zoo.generate outside jit.")
    if not max_new_tokens:
        return jnp.zeros((len(tokens), 0), jnp.int32)
    if isinstance(model, AbstractLanguageModel):
        used = {"do_sample": temperature > 0, "temperature": temperature, "top_k": top_k}
        _mention_unused(Extras.of(model.config).generation_settings(), used | {"top_p": top_p})
    model, mesh = eqx.nn.inference_mode(model), mesh_of(model)
    stops = np.array([] if eos_id is None else eos_id, np.int32).reshape(-1)
    key = shard(jax.random.key(0) if key is None else key, mesh)
    if temperature > 0:
        sampling = Sampling(np.float32(temperature), top_k, top_p and np.float32(top_p), stops, key)
    else:
        sampling = Sampling(None, None, None, stops, key)
    route: Any = generate_cached if can_cache(model) else generate_uncached
    with jax.set_mesh(mesh):
        prompts = np.where(mask, tokens, 0).astype(np.int32)
        return route(model, prompts, mask, max_new_tokens, sampling, callback)


def _padded(tokens: Any, mask: Any) -> tuple[np.ndarray, np.ndarray]:
    """The prompts as one array, and its mask."""
    is_listed = isinstance(tokens, Sequence) and all(np.ndim(row) == 1 for row in tokens)
    lengths = np.array([len(row) for row in tokens] if is_listed else [], int)
    if len(set(lengths)) <= 1:
        tokens = np.asarray(tokens)
        return tokens, np.ones(tokens.shape, bool) if mask is None else np.asarray(mask, bool)
    if mask is not None:
        raise UsageError("Prompts of different lengths are padded for you. Leave out the mask.")
    longest = lengths.max()
    rows = [np.pad(row, (longest - len(row), 0)) for row in tokens]
    return np.stack(rows), np.arange(longest) >= longest - lengths[:, None]


def _mention_unused(recommended: dict[str, Any], used: dict[str, Any]) -> None:
    if unused := [f"{name}={x}" for name, x in recommended.items() if used.get(name) != x]:
        warnings.warn(
            f"The checkpoint recommends {', '.join(unused)}, which is not applied. Sampling "
            "follows only the temperature, top_k and top_p that you give.",
            stacklevel=3,
        )


def _check_prompts(model: Any, tokens: np.ndarray, mask: np.ndarray, new: int) -> None:
    if (family := family_of(model)) is not None and family.kind != "decoder":
        raise UsageError(
            f"{type(model).__name__} does not predict the next token, so it cannot generate. Use a "
            "language model, such as GPT2 or Llama."
        )
    check_count("max_new_tokens", new, 0)
    if tokens.ndim != 2 or mask.shape != tokens.shape:
        raise UsageError(
            f"tokens and mask must have one shape, (batch, time), but have {tokens.shape} and "
            f"{mask.shape}. For a single prompt, pass [tokens]."
        )
    if not mask.size or not mask[:, -1].all() or (mask[:, :-1] > mask[:, 1:]).any():
        raise UsageError("Each prompt needs at least one token, with any padding on the left.")
    longest = int(mask.sum(1).max())
    if isinstance(model, AbstractLanguageModel):
        vocab, limit = model.config.vocab_size, model.config.max_length
    else:
        vocab, limit = vocabulary_size(eqx.nn.inference_mode(model), longest), None
    if tokens.dtype.kind not in "iu" or tokens[mask].min() < 0 or tokens[mask].max() >= vocab:
        raise UsageError(f"Tokens must be integers from 0 to {vocab - 1}. Is the tokenizer right?")
    if limit is not None and longest + new > limit:
        raise UsageError(
            f"A prompt of {longest} tokens and {new} new ones exceed the model's context length, "
            f"{limit}. Shorten the prompt, or ask for at most {max(limit - longest, 0)}."
        )
