"""Stop strings, as an automaton that reads a token at a time. So a compiled loop can find them."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Bool, Int


class Stops(NamedTuple):
    """A state is the longest start of a pattern with which the text ends."""

    after: Int[ArrayLike, "states vocab"]  # the state after each token
    completes: Bool[ArrayLike, "states vocab"]  # whether a pattern ends within that token
    longest: int  # of the patterns, which no more tokens than that can spell

    @classmethod
    def of(cls, patterns: Sequence[Sequence[int]], spellings: Sequence[Sequence[int]]) -> "Stops":
        """Both are made of symbols: bytes, or the tokens themselves."""
        symbols = {symbol: i for i, symbol in enumerate({x for row in patterns for x in row}, 1)}
        moves, is_whole = _automaton([tuple(symbols[x] for x in row) for row in patterns])
        after = np.repeat(np.arange(len(moves), dtype=np.int32)[:, None], len(spellings), 1)
        completes, unfinished = np.zeros(after.shape, bool), list(range(len(spellings)))
        for at in range(max(map(len, spellings))):
            unfinished = [token for token in unfinished if at < len(spellings[token])]
            read = np.array([symbols.get(spellings[token][at], 0) for token in unfinished])
            after[:, unfinished] = states = moves[after[:, unfinished], read[None]]
            completes[:, unfinished] |= is_whole[states]
        return cls(after, completes, max(map(len, patterns)))

    def end_in(self, tokens: Int[Array, "rows count"]) -> Bool[Array, " rows"]:
        """Whether a pattern ends within the last of them. Padding is -1."""

        def read(state: Array, token: Array) -> tuple[Array, None]:
            return jnp.where(token < 0, 0, jnp.asarray(self.after)[state, token]), None

        state, _ = jax.lax.scan(read, jnp.zeros(len(tokens), jnp.int32), tokens[:, :-1].T)
        return jnp.asarray(self.completes)[state, tokens[:, -1]]


def _automaton(patterns: list[tuple[int, ...]]) -> tuple[np.ndarray, np.ndarray]:
    """The state after each symbol, of which 0 is any other; and the states that end a pattern."""
    starts = sorted({pattern[:i] for pattern in patterns for i in range(len(pattern) + 1)})
    numbers = {start: number for number, start in enumerate(starts)}

    def endings(text: tuple[int, ...]) -> list[tuple[int, ...]]:
        return [text[i:] for i in range(len(text) + 1) if text[i:] in numbers]

    symbols = range(max(map(max, patterns)) + 1)
    moves = [[numbers[endings((*start, x))[0]] for x in symbols] for start in starts]
    return np.array(moves), np.array([not set(patterns).isdisjoint(endings(x)) for x in starts])
