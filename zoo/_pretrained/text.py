"""Completing text with a checkpoint and its tokenizer."""

from typing import Any

import jax

from zoo._errors import UsageError
from zoo._generation import generate
from zoo._pretrained.files import Repository


def tokenizer_of(name: str) -> Any:
    from tokenizers import Tokenizer

    path = Repository(name).need("tokenizer.json")
    try:
        return Tokenizer.from_file(str(path))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UsageError(f"{path} is not a tokenizer: {error}") from error


def complete(model: Any, tokenizer: Any, prompt: str, seed: int, **options: Any) -> str:
    """The prompt and its continuation."""
    config = getattr(model, "config", None)
    eos, bos = getattr(config, "eos_id", None), getattr(config, "bos_id", None)
    ids = tokenizer.encode(prompt).ids or [bos] * (bos is not None)
    new = generate(model, [ids], eos_id=eos, key=jax.random.key(seed), **options)[0].tolist()
    stops = eos if isinstance(eos, tuple) else (eos,)
    end = next((i for i, token in enumerate(new) if token in stops), len(new))
    return tokenizer.decode(ids + new[:end])
