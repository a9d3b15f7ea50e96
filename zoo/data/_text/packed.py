"""Texts that share rows, so that a model spends little on padding and few shapes compile."""

import bisect
import collections
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Self

import equinox as eqx
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int

from zoo._base import power_of_two

_NARROWEST = 64  # of the rows that texts are sorted into


class Row(NamedTuple):
    width: int
    starts: dict[int, int]  # by each of its texts' number


def rows_for(lengths: Sequence[int], width_for: Callable[[int], int]) -> Iterator[Row]:
    """Each row takes the longest text that is left, and then always the longest that still fits."""
    waiting = collections.defaultdict(list)
    for number, length in enumerate(lengths):
        waiting[length].append(number)
    sizes = sorted(waiting)
    while sizes:
        row, used = Row(width_for(sizes[-1]), {}), 0
        while fitting := bisect.bisect_right(sizes, row.width - used):
            size = sizes[fitting - 1]
            row.starts[waiting[size].pop()] = used
            used += size
            if not waiting[size]:
                del sizes[fitting - 1]
        yield row


class PackedTexts(eqx.Module):
    """Texts apart from each other, and where each goes among the rows that a model reads.

    The rows are filled only inside the step, so any selection of a batch's examples is a batch too.
    """

    tokens: Int[Array, "*texts width"]  # -1 is padding
    unpooled: Int[Array, "*texts"]  # how many of the first tokens are left out of the vector
    starts: Int[Array, "*texts"]  # counted over all the rows
    row_count: int = eqx.field(static=True)

    @classmethod
    def of(cls, texts: Sequence[Any], unpooled: Any, rows: Sequence[Row], row_count: int) -> Self:
        """The rows have one width. A text that is in none of them must be empty."""
        width = rows[0].width
        tokens: Any = np.full((len(texts), width), -1, np.int32)
        starts: Any = np.zeros(len(texts), np.int32)
        for at, row in enumerate(rows):
            for number, start in row.starts.items():
                tokens[number, : len(texts[number])] = texts[number]
                starts[number] = at * width + start
        unpooled = np.broadcast_to(unpooled, len(texts)).astype(np.int32)
        return cls(tokens, unpooled, starts, row_count)

    @property
    def is_there(self) -> Bool[Array, "*texts"]:
        return self.tokens[..., 0] >= 0

    @property
    def lengths(self) -> Int[Array, "*texts"]:
        return (self.tokens >= 0).sum(-1)

    def one_a_row(self) -> Self:
        count, width = self.starts.size, self.tokens.shape[-1]
        starts = width * jnp.arange(count).reshape(self.starts.shape)
        return type(self)(self.tokens, self.unpooled, starts, count)

    def in_rows(self, values: Int[Array, "*texts #width"]) -> Int[Array, "rows width"]:
        """A value for each token, at that token's place. Elsewhere is -1."""
        width = self.tokens.shape[-1]
        size = self.row_count * width
        places = jnp.add.outer(self.starts, jnp.arange(width))
        places = jnp.where(self.tokens >= 0, places, size)
        empty = jnp.full(size, -1, values.dtype)
        values = jnp.broadcast_to(values, places.shape)
        return empty.at[places].max(values, mode="drop").reshape(-1, width)


def packed_in_batches(
    texts: Sequence[Any], unpooled: int, limit: int, row_count: int
) -> Iterator[tuple[list[int], PackedTexts]]:
    """Batches of all the texts, each with the numbers of those that it begins with."""
    rows = rows_for(
        [len(text) for text in texts], lambda n: min(power_of_two(max(n, _NARROWEST)), limit)
    )
    for _, of_a_width in itertools.groupby(rows, lambda row: row.width):
        alike = list(of_a_width)
        groups = [alike[at : at + row_count] for at in range(0, len(alike), row_count)]
        most = max(sum(len(row.starts) for row in group) for group in groups)
        for group in groups:
            numbers = [number for row in group for number in row.starts]
            place = {number: at for at, number in enumerate(numbers)}
            own = [texts[number] for number in numbers] + [()] * (most - len(numbers))
            renumbered = [
                Row(row.width, {place[number]: at for number, at in row.starts.items()})
                for row in group
            ]
            yield numbers, PackedTexts.of(own, unpooled, renumbered, len(groups[0]))
