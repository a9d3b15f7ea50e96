"""What to continue, checked and as arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import numpy as np
from jaxtyping import Bool, Int

from zoo._base import UsageError, check_count, needs
from zoo._sharding import any_mesh, to_host
from zoo.models import AbstractEncoderDecoder, AbstractLanguageModel, family_of


class Source(NamedTuple):
    """The input of an encoder. Only tokens have a mask."""

    inputs: Any
    mask: Any


class Request(NamedTuple):
    prompts: Int[np.ndarray, "batch time"]  # padded on the left, with zeros
    mask: Bool[np.ndarray, "batch time"]
    new_tokens: int
    source: Source | None
    vocab_size: int


def logits_of(model: Any, tokens: Any, source: Source | None = None) -> Any:
    """For one text, by the model's own call."""
    if source is not None:
        return model(source.inputs, tokens, source.mask)
    names = ("mask", "positions", "segment_ids", "cache", "key")
    return model(tokens, **{name: None for name in names if needs(model, name)})


def make_request(model: Any, tokens: Any, mask: Any, prompt: Any, count: int) -> Request:
    """From the arguments of `zoo.generate`."""
    check_count("max_new_tokens", count, 0)
    (tokens, mask, prompt), source = to_host((tokens, mask, prompt)), None
    if isinstance(model, AbstractEncoderDecoder):
        source = _source(model, tokens, mask)
        tokens, mask = _decoder_prompts(prompt, len(source.inputs), model.config.start_id), None
    elif (family := family_of(model)) is not None and family.kind != "decoder":
        raise UsageError(
            f"{type(model).__name__} does not predict the next token, so it cannot generate. Use a "
            "language model, such as GPT2 or Llama."
        )
    elif prompt is not None:
        raise UsageError("prompt is for an encoder-decoder. This model's prompts are its tokens.")
    tokens, mask = _padded(tokens, mask)
    if not mask[:, -1].all() or (mask[:, :-1] > mask[:, 1:]).any():
        raise UsageError("Each prompt needs at least one token, with any padding on the left.")
    longest = int(mask.sum(1).max())
    vocab, limit = limits_of(model, longest)
    if limit is not None and longest + count > limit:
        raise UsageError(
            f"A prompt of {longest} tokens and {count} new ones exceed the model's context length, "
            f"{limit}. Shorten the prompt, or ask for at most {max(limit - longest, 0)}."
        )
    return Request(_in_vocabulary(tokens, mask, vocab), mask, count, source, vocab)


def limits_of(model: Any, length: int) -> tuple[int, int | None]:
    """The size of its vocabulary, and the longest text that it takes if it says."""
    if isinstance(model, AbstractLanguageModel | AbstractEncoderDecoder):
        return model.config.vocab_size, model.config.max_length
    with any_mesh():
        return _vocabulary_size(eqx.nn.inference_mode(model), length), None


def _source(model: AbstractEncoderDecoder, inputs: Any, mask: Any) -> Source:
    if len(inputs) and np.asarray(inputs[0]).dtype.kind not in "iu" and np.size(inputs[0]):
        if np.ndim(inputs) != 3 or mask is not None:
            raise UsageError(
                "Spectrograms must have the shape (batch, mels, frames), and no mask, but have "
                f"{np.shape(inputs)}. For a single one, pass [spectrogram]."
            )
        return Source(np.asarray(inputs, np.float32), None)
    tokens, mask = _padded(inputs, mask)
    if not mask.any(1).all():
        raise UsageError("Each of the encoder's texts needs at least one token.")
    return Source(_in_vocabulary(tokens, mask, model.config.vocab_size), mask)


def _decoder_prompts(prompt: Any, rows: int, start: int) -> list[list[int]]:
    prompts = [] if prompt is None else list(prompt)
    if all(np.ndim(token) == 0 for token in prompts):
        prompts = [prompts] * rows
    if len(prompts) != rows:
        raise UsageError(
            f"There are {rows} inputs, but {len(prompts)} prompts. Give one, or one each."
        )
    return [list(row) if start in row else [start, *row] for row in prompts]


def _padded(tokens: Any, mask: Any) -> tuple[np.ndarray, np.ndarray]:
    """The texts as one array, and its mask."""
    is_listed = isinstance(tokens, Sequence) and all(np.ndim(row) == 1 for row in tokens)
    lengths = np.array([len(row) for row in tokens] if is_listed else [], int)
    if len(set(lengths)) > 1:
        if mask is not None:
            raise UsageError("Prompts of different lengths are padded for you. Leave out the mask.")
        longest = lengths.max()
        tokens = [np.pad(row, (longest - len(row), 0)) for row in tokens]
        mask = np.arange(longest) >= longest - lengths[:, None]
    tokens = np.asarray(tokens)
    mask = np.ones(tokens.shape, bool) if mask is None else np.asarray(mask, bool)
    if tokens.ndim != 2 or mask.shape != tokens.shape:
        raise UsageError(
            f"tokens and mask must have one shape, (batch, time), but have {tokens.shape} and "
            f"{mask.shape}. For a single prompt, pass [tokens]."
        )
    if not tokens.size:
        raise UsageError("Each prompt needs at least one token.")
    return tokens, mask


def _in_vocabulary(tokens: np.ndarray, mask: np.ndarray, vocab: int) -> np.ndarray:
    if tokens.dtype.kind not in "iu" or tokens[mask].min() < 0 or tokens[mask].max() >= vocab:
        raise UsageError(f"Tokens must be integers from 0 to {vocab - 1}. Is the tokenizer right?")
    return np.where(mask, tokens, 0).astype(np.int32)


def _vocabulary_size(model: Any, length: int) -> int:
    logits = eqx.filter_eval_shape(logits_of, model, np.zeros(length, np.int32))
    shape = getattr(logits, "shape", None)
    if shape is None or len(shape) != 2 or shape[0] != length:
        raise UsageError(
            f"To generate, a model must map {length} tokens to logits of shape ({length}, vocab), "
            f"but {type(model).__name__} gives {shape or type(logits).__name__}."
        )
    return shape[1]
