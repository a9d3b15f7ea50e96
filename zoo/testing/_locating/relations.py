"""How a value on a mesh stands to the values of one device."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Literal

import numpy as np

from zoo.testing._values import distance, numbers, size_of

Relation = Literal["copy", "slice", "term"]
_PREFERRED: tuple[Relation, ...] = ("copy", "slice", "term")


@dataclasses.dataclass(frozen=True)
class Likeness:
    """Arrays are alike if they differ by at most a `share` of their size, plus `floor`.

    One may be a stretch of the other from any of `starts` on, as a text is of a longer one.
    """

    share: float
    floor: float = 0.0
    starts: Sequence[int] = ()

    def departure(self, found: np.ndarray, expected: np.ndarray) -> float | None:
        """As a share of the size; 0 if they are alike, and None if their shapes do not fit."""
        shares = []
        for a, b in self._laid_together(found, expected):
            gap, size = distance(a, b), size_of(b) or size_of(a)
            shares.append(0.0 if gap <= self.share * size + self.floor else gap / (size or 1))
        return min(shares, default=None)

    def _laid_together(
        self, a: np.ndarray, b: np.ndarray
    ) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        if a.squeeze().shape == b.squeeze().shape:
            yield a.squeeze(), b.squeeze()
        elif self.starts and a.ndim == b.ndim:
            lengths = {pair for pair in zip(a.shape, b.shape, strict=True) if pair[0] != pair[1]}
            if len(lengths) == 1:
                short, long = sorted(lengths.pop())
                common = tuple(map(min, a.shape, b.shape))
                for start in (start for start in self.starts if start + short <= long):
                    yield _stretch(a, common, start), _stretch(b, common, start)


def _stretch(x: np.ndarray, shape: tuple[int, ...], start: int) -> np.ndarray:
    return x[
        tuple(
            slice(None) if n == m else slice(start, start + m)
            for n, m in zip(x.shape, shape, strict=True)
        )
    ]


class Pool:
    """One device's values. Any of them may be the one that a device holds a part of."""

    def __init__(self, arrays: Iterable[Any], likeness: Likeness):
        self.likeness = likeness
        self._by_size = collections.defaultdict(list)
        for x in map(numbers, {id(x): x for x in arrays}.values()):
            self._by_size[x.size].append((_norm(x), x))

    def relation(self, each: Any, axes: int) -> Relation | None:
        """`each` has that many leading dimensions for devices."""
        found = {
            relation for relation, whole in self._wholes(numbers(each), axes) if self._has(whole)
        }
        return next((relation for relation in _PREFERRED if relation in found), None)

    def _wholes(self, each: np.ndarray, axes: int) -> Iterator[tuple[Relation, np.ndarray]]:
        """Every way to put the devices' values together, an axis at a time from the last."""
        if not axes:
            yield "copy", each
            return
        parts = list(np.moveaxis(each, axes - 1, 0))
        with np.errstate(invalid="ignore", over="ignore"):
            ways: list[tuple[Relation, Any]] = [
                ("term", sum(parts)),
                ("term", sum(parts) / len(parts)),
            ]
        if not any(self.likeness.departure(part, parts[0]) for part in parts):
            ways.append(("copy", parts[0]))
        ways += [("slice", np.concatenate(parts, dim)) for dim in range(axes - 1, each.ndim - 1)]
        for relation, joined in ways:
            for outer, whole in self._wholes(np.asarray(joined), axes - 1):
                yield max(relation, outer, key=_PREFERRED.index), whole

    def _has(self, x: np.ndarray) -> bool:
        """Batching may have put the dimensions of the two in different orders."""
        norm = _norm(x)
        slack = (self.likeness.share * size_of(x) + self.likeness.floor) * math.sqrt(x.size)
        for other_norm, other in self._by_size[x.size]:
            if abs(norm - other_norm) <= 2 * slack:
                orders = itertools.islice(itertools.permutations(range(x.squeeze().ndim)), 720)
                arranged = itertools.chain(
                    [x.reshape(other.shape)], map(x.squeeze().transpose, orders)
                )
                if any(self.likeness.departure(y, other) == 0 for y in arranged):
                    return True
        if not self.likeness.starts:
            return False
        others = (other for listed in list(self._by_size.values()) for _, other in listed)
        return any(self.likeness.departure(x, other) == 0 for other in others)


def _norm(x: np.ndarray) -> float:
    sizes = np.abs(x).astype(np.float64)
    return float(np.linalg.norm(sizes[sizes < 1e29]))
