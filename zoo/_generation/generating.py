"""Generating: the arguments, and the choice of route."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int, PRNGKeyArray

from zoo._base import UsageError
from zoo._generation.cached import Callback, generate_cached
from zoo._generation.request import Request, make_request
from zoo._generation.route import can_cache
from zoo._generation.rules import Rules
from zoo._generation.searches import OneByOne, Search
from zoo._generation.settings import counts_for, rules_for, search_for, settings_of
from zoo._generation.uncached import generate_uncached
from zoo._kernels import as_computed, tuned_kernels
from zoo._sharding import is_tracing, mesh_of, shard
from zoo.data import Tokenizer, opening_of, writes_transcripts


def generate(
    model: Callable[..., Array],
    tokens: Int[ArrayLike, "batch time"] | Sequence[Sequence[int]],
    max_new_tokens: int | None = None,
    mask: Bool[ArrayLike, "batch time"] | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float | None = None,
    eos_id: int | Sequence[int] | None = None,
    key: PRNGKeyArray | None = None,
    *,
    prompt: Sequence[int] | Sequence[Sequence[int]] | None = None,
    callback: Callback | None = None,
    num_beams: int | None = None,
    length_penalty: float | None = None,
    repetition_penalty: float | None = None,
    no_repeat_ngram_size: int | None = None,
    min_new_tokens: int | None = None,
    min_p: float | None = None,
    stop: str | Sequence[str | Sequence[int]] | None = None,
    tokenizer: Tokenizer | None = None,
    **settings: Any,
) -> Int[Array, "batch max_new_tokens"]:
    """Continues each prompt, on the mesh that the model's weights are on.

    None means "as the checkpoint says". The tokens are those of transformers with
    `do_sample=False`, unless `temperature`, `top_k`, `top_p` or `min_p` asks for sampling.

    Args:
        model: any callable from one sequence of tokens to its logits. It runs in one
            compiled loop if it has `init_cache` and takes a `cache`, or is an
            `AbstractLanguageModel` or `AbstractEncoderDecoder` whose layers do. Any other is
            called on the whole text for each new token.
        tokens: the prompts, as lists of any lengths, or as an array that is padded on the left.
            For an encoder-decoder, the encoder's texts or spectrograms.
        max_new_tokens: how many tokens to add to each; 32 if the checkpoint does not say.
        mask: False at the padding.
        temperature: divides the logits. 0 is greedy.
        top_k: samples only among this many of the likeliest tokens.
        top_p: then only among the fewest whose probabilities add up to this.
        eos_id: one token, several or `[]`. A row that gives one repeats it from then on, and the
            loop ends when every row has.
        key: for sampling.
        prompt: what an encoder-decoder's texts begin with: one for all, or one each. The start
            token is put before one that lacks it. Whisper's default has a language and a task.
        callback: gets each row's newest token, as soon as it is settled.
        num_beams: how many texts to follow for each prompt. The best one is returned.
        length_penalty: beams are ranked by their log-probability over their length to this power.
        repetition_penalty: above 1, makes the tokens that the text already has less likely.
        no_repeat_ngram_size: no run of so many tokens comes twice.
        min_new_tokens: before these, no end token comes.
        min_p: samples only among tokens with at least this share of the likeliest's probability.
        stop: texts, or lists of tokens. A row ends with the token that completes one, and is then
            filled with its end token, or without one, with that token.
        tokenizer: for texts to stop at; by default, that of the model's checkpoint.
        settings: others of `generation_config.json`, by transformers' names. Here None switches
            one off. `do_sample=True` samples as the checkpoint does.

    Returns:
        The new tokens, without the prompts.
    """
    named = {
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "eos_token_id": eos_id,
        "num_beams": num_beams,
        "length_penalty": length_penalty,
        "repetition_penalty": repetition_penalty,
        "no_repeat_ngram_size": no_repeat_ngram_size,
        "min_new_tokens": min_new_tokens,
        "min_p": min_p,
        "stop_strings": stop,
    }
    given = settings | {name: value for name, value in named.items() if value is not None}
    request, settings = make_request(model, tokens, mask, prompt), settings_of(model, given)
    if callback is not None and is_tracing(model):
        raise UsageError("A callback needs each token's value. Call zoo.generate outside jit.")
    if prompt is None and request.source is not None and writes_transcripts(settings):
        request = make_request(model, tokens, mask, transcript_opening(model, request, settings))
    counts = counts_for(settings, request)
    if key is not None and not is_tracing(model):
        key = shard(key, mesh_of(model))
    rules = rules_for(settings, request, counts, tokenizer or _tokenizer_for(model, settings))
    search = search_for(settings, rules, key)
    if not counts.max():
        return jnp.zeros((len(counts), 0), jnp.int32)
    return _fulfil(model, request, search, callback)


def transcript_opening(model: Any, request: Request, settings: Mapping[str, Any]) -> Any:
    rows = len(request.prompts)

    def detect(languages: list[int]) -> Array:
        others = ~np.isin(np.arange(request.vocab_size), languages)
        rules = Rules(request.prompts, np.ones(rows, np.int32), np.zeros(0, np.int32), never=others)
        return _fulfil(model, request, OneByOne(rules, None), None)[:, 0]

    return opening_of(settings, model.config.start_id, rows, detect)


def _tokenizer_for(model: Any, settings: Mapping[str, Any]) -> Tokenizer | None:
    has_texts = any(isinstance(each, str) for each in settings["stop_strings"] or ())
    origin = getattr(getattr(model, "config", None), "origin", None)
    return Tokenizer.from_pretrained(*origin) if has_texts and origin else None


@contextlib.contextmanager
def on_its_mesh(model: Any) -> Iterator[None]:
    """Inside `jit`, the mesh is the caller's."""
    if is_tracing(model):
        yield
        return
    with jax.set_mesh(mesh_of(model)), tuned_kernels():
        yield


def _fulfil(model: Any, request: Request, search: Search, callback: Callback | None) -> Array:
    model = eqx.nn.inference_mode(as_computed(model))
    if is_tracing(model):  # as when a loss makes rollouts: tokens have no gradient
        weights, rest = eqx.partition(model, eqx.is_inexact_array)
        model = eqx.combine(jax.lax.stop_gradient(weights), rest)
    count = int(np.max(search.rules.counts))
    with on_its_mesh(model):
        route = generate_cached if can_cache(model, request, count) else generate_uncached
        if search.beams == 1 or callback is None:
            return route(model, request, search, count, callback)
        out = route(model, request, search, count, None)
    for newest in np.array(out).T:  # until the search ends, any token may change
        callback(newest)
        if np.isin(newest, search.rules.ends).all():
            break
    return out
