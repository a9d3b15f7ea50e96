"""What to continue, checked and as arrays."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Bool, Int

from zoo._base import UsageError, needs
from zoo._sharding import any_mesh, to_host
from zoo.models import AbstractEncoderDecoder, AbstractLanguageModel, family_of


class Source(NamedTuple):
    """The input of an encoder. Only tokens have a mask."""

    inputs: Any
    mask: Any


class Request(NamedTuple):
    """Inside `jit`, its arrays may be traced."""

    prompts: Int[np.ndarray, "batch time"]  # padded on the left, with zeros
    mask: Bool[np.ndarray, "batch time"]
    source: Source | None
    vocab_size: int
    limit: int | None  # of a text's length

    @property
    def lengths(self) -> Int[np.ndarray, " batch"] | None:
        """None if they are not known yet."""
        return None if _is_traced(self.mask) else self.mask.sum(1)


def _is_traced(x: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x))


def logits_of(model: Any, tokens: Any, source: Source | None = None) -> Any:
    """For one text, by the model's own call."""
    if source is not None:
        return model(source.inputs, tokens, source.mask)
    names = ("mask", "positions", "segment_ids", "cache", "key")
    return model(tokens, **{name: None for name in names if needs(model, name)})


def make_request(model: Any, tokens: Any, mask: Any = None, prompt: Any = None) -> Request:
    """From the arguments of `zoo.generate`."""
    tokens, mask, prompt = (x if _is_traced(x) else to_host(x) for x in (tokens, mask, prompt))
    source = None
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
    if not _is_traced(mask) and (not mask[:, -1].all() or (mask[:, :-1] > mask[:, 1:]).any()):
        raise UsageError("Each prompt needs at least one token, with any padding on the left.")
    vocab, limit = limits_of(model, mask.shape[1] if _is_traced(mask) else int(mask.sum(1).max()))
    return Request(in_vocabulary(tokens, mask, vocab), mask, source, vocab, limit)


def limits_of(model: Any, length: int) -> tuple[int, int | None]:
    """The size of its vocabulary, and the longest text that it takes if it says."""
    if isinstance(model, AbstractLanguageModel | AbstractEncoderDecoder):
        return model.config.vocab_size, model.config.max_length
    with any_mesh():
        return _vocabulary_size(eqx.nn.inference_mode(model), length), None


def _source(model: AbstractEncoderDecoder, inputs: Any, mask: Any) -> Source:
    if len(inputs) and _array(inputs[0]).dtype.kind not in "iu" and np.size(inputs[0]):
        if (inputs := _array(inputs)).ndim != 3 or mask is not None:
            raise UsageError(
                "Spectrograms must have the shape (batch, mels, frames), and no mask, but have "
                f"{np.shape(inputs)}. For a single one, pass [spectrogram]."
            )
        return Source(inputs.astype(np.float32), None)
    tokens, mask = _padded(inputs, mask)
    if not _is_traced(mask) and not mask.any(1).all():
        raise UsageError("Each of the encoder's texts needs at least one token.")
    return Source(in_vocabulary(tokens, mask, model.config.vocab_size), mask)


def _decoder_prompts(prompt: Any, rows: int, start: int) -> Any:
    if _is_traced(prompt):  # which must then begin with the start token
        return jnp.broadcast_to(_array(prompt), (rows, _array(prompt).shape[-1]))
    prompts = [] if prompt is None else list(prompt)
    if all(np.ndim(token) == 0 for token in prompts):
        prompts = [prompts] * rows
    if len(prompts) != rows:
        raise UsageError(
            f"There are {rows} inputs, but {len(prompts)} prompts. Give one, or one each."
        )
    return [list(row) if start in row else [start, *row] for row in prompts]


def _array(x: Any) -> Any:
    return jnp.asarray(x) if _is_traced(x) else np.asarray(x)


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
    tokens = _array(tokens)
    mask = np.ones(tokens.shape, bool) if mask is None else _array(mask).astype(bool)
    if tokens.ndim != 2 or mask.shape != tokens.shape:
        raise UsageError(
            f"tokens and mask must have one shape, (batch, time), but have {tokens.shape} and "
            f"{mask.shape}. For a single prompt, pass [tokens]."
        )
    if not tokens.size:
        raise UsageError("Each prompt needs at least one token.")
    return tokens, mask


def in_vocabulary(tokens: np.ndarray, mask: np.ndarray, vocab: int) -> Any:
    if _is_traced((tokens, mask)):
        return jnp.where(mask, tokens, 0).astype(jnp.int32)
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
