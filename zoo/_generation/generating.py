"""Generating: the settings of sampling, and the choice of route."""

import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from zoo._base import UsageError, check_count, warn
from zoo._generation.cached import generate_cached
from zoo._generation.request import Request, make_request
from zoo._generation.route import can_cache
from zoo._generation.sampling import Callback, Sampling
from zoo._generation.uncached import generate_uncached
from zoo._kernels import tuned_kernels
from zoo._sharding import is_tracing, mesh_of, shard
from zoo.models import AbstractEncoderDecoder, AbstractLanguageModel, Extras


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
    prompt: Sequence[int] | Sequence[Sequence[int]] | None = None,
    callback: Callback | None = None,
) -> Int[Array, "batch max_new_tokens"]:
    """Continues each prompt, on the mesh that the model's weights are on.

    Args:
        model: any callable from one sequence of tokens to its logits. It runs in one
            compiled loop if it has `init_cache` and takes a `cache`, or is an
            `AbstractLanguageModel` or `AbstractEncoderDecoder` whose layers do. Any other is
            called on the whole text for each new token.
        tokens: the prompts, as lists of any lengths, or as an array that is padded on the left.
            For an encoder-decoder, the encoder's texts or spectrograms.
        max_new_tokens: how many tokens to add to each.
        mask: False at the padding.
        temperature: 0 is greedy. Above that, logits are divided by it, and tokens are sampled.
        top_k: samples only among this many of the likeliest tokens.
        top_p: then only among the fewest whose probabilities add up to this.
        eos_id: one token or several. A row that gives one repeats it from then on, and the loop
            ends when every row has.
        key: for sampling.
        prompt: what an encoder-decoder's texts begin with: one for all, or one each. The start
            token is put before one that lacks it.
        callback: gets each row's newest token, as soon as there is one.

    Returns:
        The new tokens, without the prompts.
    """
    request = make_request(model, tokens, mask, prompt, max_new_tokens)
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
        return jnp.zeros((len(request.prompts), 0), jnp.int32)
    if isinstance(model, AbstractLanguageModel | AbstractEncoderDecoder):
        used = {"do_sample": temperature > 0, "temperature": temperature, "top_k": top_k}
        _mention_unused(Extras.of(model.config).generation_settings(), used | {"top_p": top_p})
    stops = np.array([] if eos_id is None else eos_id, np.int32).reshape(-1)
    key = jax.random.key(0) if key is None else key
    if temperature > 0:
        sampling = Sampling(np.float32(temperature), top_k, top_p and np.float32(top_p), stops, key)
    else:
        sampling = Sampling(None, None, None, stops, key)
    return fulfil(model, request, sampling, callback)


def fulfil(
    model: Any, request: Request, sampling: Sampling, callback: Callback | None = None
) -> Int[Array, "batch count"]:
    model, mesh = eqx.nn.inference_mode(model), mesh_of(model)
    sampling = sampling._replace(key=shard(sampling.key, mesh))
    with jax.set_mesh(mesh), tuned_kernels():
        route = generate_cached if can_cache(model, request) else generate_uncached
        return route(model, request, sampling, callback)


def _mention_unused(recommended: dict[str, Any], used: dict[str, Any]) -> None:
    if unused := [
        f"{name}={reprlib.repr(x)}" for name, x in recommended.items() if used.get(name) != x
    ]:
        warn(
            f"The checkpoint recommends {', '.join(unused)}, which is not applied. Sampling "
            "follows only the temperature, top_k and top_p that you give.",
            stacklevel=3,
        )
