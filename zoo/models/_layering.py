"""Stacking layers that are not all alike. A layer's kind is any value that says how it differs."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
from jaxtyping import PRNGKeyArray

from zoo import nn
from zoo._kernels import Remat


@dataclasses.dataclass(frozen=True, eq=False)
class Alone:
    """A layer of this kind that stands in no stack, so that it can lend to the later ones."""

    kind: Any


class Run(NamedTuple):
    """From the layer `start` on, a pattern of kinds that comes `repeats` times."""

    start: int
    pattern: Sequence[Any]
    repeats: int


def runs_in(kinds: Sequence[Any]) -> list[Run]:
    """At each place, the pattern whose repeats reach furthest."""
    runs, start = [], 0
    while start < len(kinds):
        rest, best = list(kinds[start:]), Run(start, kinds[start : start + 1], 1)
        for period in range(1, len(rest) // 2 + 1):
            repeats = 1
            while rest[repeats * period : (repeats + 1) * period] == rest[:period]:
                repeats += 1
            if repeats > 1 and repeats * period > best.repeats * len(best.pattern):
                best = Run(start, rest[:period], repeats)
        runs.append(best)
        start += best.repeats * len(best.pattern)
    return runs


def stacked(
    kinds: Sequence[Any], make: Callable[[Any, PRNGKeyArray], Any], remat: Remat, key: PRNGKeyArray
) -> nn.Stack | nn.Series:
    """A stack for each run, of the layers `make(kind, key)`."""

    def in_series(items: Sequence[Any], build: Callable[..., Any], key: PRNGKeyArray) -> Any:
        if len(items) == 1:
            return build(items[0], key)
        return nn.Series(list(map(build, items, jax.random.split(key, len(items)))))

    def stack(run: Run, key: PRNGKeyArray) -> Any:
        if isinstance(run.pattern[0], Alone):
            return make(run.pattern[0].kind, key)
        return nn.Stack(
            lambda k: in_series(run.pattern, make, k), run.repeats, remat=remat, key=key
        )

    return in_series(runs_in(kinds), stack, key)


def repeated(pattern: Sequence[Any], depth: int) -> list[Any]:
    return [pattern[i % len(pattern)] for i in range(depth)]
