"""The loss of a tag for each word, and the spans that tags describe."""

import dataclasses
import re
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from zoo._base import Loss
from zoo.losses._labels import classification


def parts_of_tag(tag: str) -> tuple[str, str]:
    """Its place in a span, as a letter, and the span's label. A plain tag continues a span."""
    found = re.fullmatch("([BIESLU])-(.+)", tag, re.DOTALL)
    return (found[1], found[2]) if found else ("I", tag)


def span_edges(
    tags: Int[Any, "*any words"], classes: Sequence[str], xp: Any = jnp
) -> tuple[Int[Any, "*any words"], Bool[Any, "*any words"], Bool[Any, "*any words"]]:
    """Each word's label as a number, and whether a span begins and ends there. -1 is padding."""
    places, labels = zip(*map(parts_of_tag, [*classes, "O"]), strict=True)
    numbers = xp.array([-1 if label == "O" else labels.index(label) for label in labels])[tags]
    opens, closes = (xp.array([x in these for x in places])[tags] for these in ("BSU", "ESLU"))
    is_apart = (numbers[..., 1:] != numbers[..., :-1]) | opens[..., 1:] | closes[..., :-1]
    edge = xp.ones((*tags.shape[:-1], 1), bool)
    begins, ends = xp.concatenate([edge, is_apart], -1), xp.concatenate([is_apart, edge], -1)
    return numbers, begins & (numbers >= 0), ends & (numbers >= 0)


def tagging(
    logits: Float[Array, "batch time classes"],
    labels: Int[Array, "batch time"],
    words: Int[Array, "batch words"],
    classes: Sequence[str],
) -> Loss:
    """`classification` of tokens, for which evaluation also reports the `f1` of whole spans.

    A span is right if its first word, its last word and its label are.

    Args:
        logits: for each token.
        labels: each token's class, or -1.
        words: where each word's first token is, and then -1, as from `zoo.data.tagged_words`.
        classes: the tags, such as "O", "B-PER" and "I-PER". E-, S-, L- and U- are understood too.
    """

    def spans(tags: Array) -> tuple[Array, Array, Array]:
        tags = jnp.where(words < 0, -1, jnp.take_along_axis(tags, words.clip(0), -1))
        numbers, begins, ends = span_edges(tags, classes)
        starts = jax.lax.cummax(jnp.where(begins, np.arange(words.shape[1])[None], 0), 1)
        return numbers, starts, ends

    found, right = spans(logits.argmax(-1)), spans(labels)
    both = (found[0] == right[0]) & (found[1] == right[1]) & found[2] & right[2]
    matches = jnp.stack([both.sum(), found[2].sum(), right[2].sum()])
    return dataclasses.replace(classification(logits, labels), matches=matches)
