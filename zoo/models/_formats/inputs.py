"""What each kind of model is called with."""

from typing import Any, NamedTuple

from zoo.models._formats.family import Kind


class Input(NamedTuple):
    """One example's argument: tokens from a vocabulary, or without one floats."""

    shape: tuple[int, ...]
    vocabulary: int | None = None


def inputs_of(kind: Kind, config: Any, length: int, side: int) -> dict[str, Input]:
    """By name and in order, for texts of `length` tokens and images of `side` pixels."""
    if kind == "image":
        return {"image": Input((config.in_channels, side, side))}
    tokens = Input((length,), config.vocab_size)
    if kind == "image-text":
        return {"image": Input((config.in_channels, side, side)), "tokens": tokens}
    if kind == "speech":
        return {"inputs": Input((config.num_mels, config.num_frames)), "decoder_tokens": tokens}
    return {"inputs": tokens, "decoder_tokens": tokens} if kind == "seq2seq" else {"tokens": tokens}


def image_side(config: Any, default: int) -> int:
    return vars(config).get("image_size", default)
