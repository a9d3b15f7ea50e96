"""What changes the scores of the next token, and what ends a text."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, ArrayLike, Bool, Float, Int

from zoo._generation.stops import Stops

Scores = Float[Array, "rows vocab"]


class Texts(NamedTuple):
    """Each row's prompt and new tokens. What is padding, or is not made yet, is -1."""

    tokens: Int[Array, "rows time"]
    end: Int[Array, ""]  # the index after the newest token
    made: Int[Array, ""]

    @classmethod
    def of(
        cls, prompts: Int[Array, "batch time"], out: Int[Array, "rows room"], made: Any
    ) -> "Texts":
        prompts = jnp.repeat(prompts, len(out) // len(prompts), 0)  # for each beam
        new = jnp.where(jnp.arange(out.shape[1])[None] < made, out, -1)
        return cls(jnp.concatenate([prompts, new], 1), prompts.shape[1] + made, made)

    @property
    def lengths(self) -> Int[Array, " rows"]:
        return (self.tokens >= 0).sum(1)

    def last(self, count: int) -> Int[Array, "rows count"]:
        padded = jnp.pad(self.tokens, [(0, 0), (count, 0)], constant_values=-1)
        return jax.lax.dynamic_slice_in_dim(padded, self.end, count, 1)


class Rules(NamedTuple):
    """None switches one off. Numbers are arrays, so that a new value compiles nothing."""

    prompts: Int[ArrayLike, "batch time"]  # -1 at the padding
    counts: Int[ArrayLike, " batch"]  # the most new tokens of each
    ends: Int[ArrayLike, " ends"]
    stops: tuple[Stops, ...] = ()
    repetition_penalty: Float[ArrayLike, ""] | None = None
    no_repeat_ngram_size: int | None = None
    bad_words: Int[ArrayLike, "words length"] | None = None  # -1 before a short one
    min_new_tokens: Int[ArrayLike, " batch"] | None = None
    forced_first: Bool[ArrayLike, " vocab"] | None = None
    forced_last: Bool[ArrayLike, " vocab"] | None = None
    never: Bool[ArrayLike, " vocab"] | None = None
    not_first: Bool[ArrayLike, " vocab"] | None = None
    renormalize: bool = False

    def applied(self, scores: Scores, out: Int[Array, "rows room"], made: Any) -> Scores:
        """In transformers' order."""
        texts = Texts.of(jnp.asarray(self.prompts), out, made)

        def of_rows(values: ArrayLike) -> Array:
            return jnp.repeat(jnp.asarray(values), len(out) // len(jnp.asarray(values)))

        if self.repetition_penalty is not None:
            penalty = self.repetition_penalty
            penalized = jnp.where(scores < 0, scores * penalty, scores / penalty)
            scores = jnp.where(_among(texts.tokens, scores), penalized, scores)
        if self.no_repeat_ngram_size is not None:
            scores = _without(scores, _repeating(texts, self.no_repeat_ngram_size))
        if self.bad_words is not None:
            scores = _without(scores, _completing(texts, jnp.asarray(self.bad_words)))
        if self.min_new_tokens is not None:
            is_early = made < of_rows(self.min_new_tokens)
            scores = _without(
                scores, jnp.where(is_early[:, None], jnp.asarray(self.ends)[None], -1)
            )
        is_first = jnp.broadcast_to(made == 0, len(out))
        if self.forced_first is not None:  # it follows a start token, and the first one follows it
            scores = _forced(scores, self.forced_first, texts.lengths == 1)
            is_first = made == (texts.lengths - made == 1)
        if self.forced_last is not None:
            scores = _forced(scores, self.forced_last, made == of_rows(self.counts) - 1)
        if self.never is not None:
            scores = jnp.where(jnp.asarray(self.never)[None], -jnp.inf, scores)
        if self.not_first is not None:
            scores = jnp.where(
                is_first[:, None] & jnp.asarray(self.not_first)[None], -jnp.inf, scores
            )
        return jax.nn.log_softmax(scores) if self.renormalize else scores

    def written(
        self, out: Int[Array, "rows room"], made: Any, new: Int[Array, " rows"]
    ) -> tuple[Int[Array, "rows room"], Bool[Array, " rows"]]:
        """With one more token, and whether that ends each text. End tokens fill the rest."""
        ends, places = jnp.asarray(self.ends), jnp.arange(out.shape[1])[None]
        is_end = jnp.isin(new, ends)
        filler = jnp.where(is_end, new, ends[0]) if len(ends) else new
        out = jnp.where(
            places < made, out, jnp.where(places == made, new[:, None], filler[:, None])
        )
        counts = jnp.asarray(self.counts)
        is_end |= made + 1 >= jnp.repeat(counts, len(out) // len(counts))
        for stops in self.stops:
            texts = Texts.of(jnp.asarray(self.prompts), out, made + 1)
            is_end |= stops.end_in(texts.last(stops.longest))
        return out, is_end


def _among(tokens: Int[Array, "rows count"], scores: Scores) -> Bool[Array, "rows vocab"]:
    """Where -1 is none."""
    rows, columns = jnp.arange(len(tokens))[:, None], jnp.where(tokens < 0, scores.shape[1], tokens)
    return jnp.zeros(scores.shape, bool).at[rows, columns].set(True, mode="drop")


def _without(scores: Scores, tokens: Int[Array, "rows count"]) -> Scores:
    return jnp.where(_among(tokens, scores), -jnp.inf, scores)


def _forced(scores: Scores, allowed: ArrayLike, rows: Bool[Array, " rows"]) -> Scores:
    only = jnp.where(jnp.asarray(allowed), 0, -jnp.inf).astype(scores.dtype)
    return jnp.where(rows[:, None], only[None], scores)


def _repeating(texts: Texts, size: int) -> Int[Array, "rows time"]:
    """The tokens that have followed the last `size - 1` before."""
    found, last = texts.tokens, texts.last(size - 1)
    for distance in range(1, min(size, found.shape[1] + 1)):
        earlier = jnp.pad(texts.tokens, [(0, 0), (distance, 0)], constant_values=-1)[:, :-distance]
        found = jnp.where((earlier == last[:, -distance, None]) & (earlier >= 0), found, -1)
    return found


def _completing(texts: Texts, words: Int[Array, "words length"]) -> Int[Array, "rows words"]:
    """The last token of each word whose others have just come."""
    starts, last = words[None, :, :-1], texts.last(words.shape[1] - 1)[:, None]
    return jnp.where(((starts == last) | (starts < 0)).all(-1), words[None, :, -1], -1)
