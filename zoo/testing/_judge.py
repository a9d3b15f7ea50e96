"""Telling a fault from rounding. docs/testing.md has the method."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np

from zoo.testing._program import Name, Program
from zoo.testing._rewriting import is_inexact
from zoo.testing._values import distance, epsilon, nudged, numbers, size_of, versions

_MARGIN = 16  # how many times the measured rounding a difference may be
_DRAWS = 2  # of nudged arguments, in each measurement
_SURE, _WIDEST = 1e-4, 1e-2  # the most that is ever put down to rounding, in each precision
_FLOAT32, _FINEST = epsilon(np.float32), 1e-13


class Row(NamedTuple):
    """How one array of the results compares."""

    name: Name
    error: float
    allowed: float
    size: float  # of its largest value on one device, or of its largest change
    is_change: bool = False
    copies_differ: bool = False

    @property
    def is_wrong(self) -> bool:
        return self.error > self.allowed


class Verdict(NamedTuple):
    rows: list[Row]
    is_wide: bool = False  # whether they are from higher precision
    only_less_exact: bool = False  # the mesh is right in higher precision, but not in its own
    is_coarse: bool = False  # constants in half precision have widened its bounds

    @property
    def wrong(self) -> list[Row]:
        return [row for row in self.rows if row.is_wrong]


class Expected:
    """One device's results for some arguments, and how far rounding moves each of them."""

    def __init__(self, reference: Program, arrays: Sequence[Any], wide: bool = False):
        self.reference, self.wide = reference, wide
        self.arrays = reference.widened(arrays) if wide else list(arrays)
        self.values = list(map(numbers, reference.run(self.arrays, wide)))
        self._sources = list(map(self._argument_behind, self.values))
        self.sizes = list(map(size_of, self._changes(self.values, self.arrays)))
        self._noise: dict[float, np.ndarray] = {}
        self._widened: Expected | None = None

    def in_higher_precision(self) -> "Expected":
        self._widened = self._widened or Expected(self.reference, self.arrays, wide=True)
        return self._widened

    def nearby(self, size: float, seed: int) -> "Expected":
        return Expected(self.reference, nudged(self.arrays, size, seed), self.wide)

    def noise(self, size: float) -> np.ndarray:
        """How far each result moves under nudged arguments, which draw every rounding anew."""
        if size not in self._noise:
            own, moves = self._changes(self.values, self.arrays), []
            for seed in range(_DRAWS):
                arrays = nudged(self.arrays, size, seed)
                values = list(map(numbers, self.reference.run(arrays, self.wide)))
                moves.append(list(map(distance, self._changes(values, arrays), own)))
            self._noise[size] = np.nan_to_num(moves, posinf=0).max(0)
        return self._noise[size]

    def largest_of_their_kinds(self) -> np.ndarray:
        largest: dict[str, float] = {}
        for name, shape, size in zip(
            self.reference.names, self.reference.shapes, self.sizes, strict=True
        ):
            largest[name.kind] = max(largest.get(name.kind, 0), size * is_inexact(shape.dtype))
        return np.array([largest[name.kind] for name in self.reference.names])

    def compare(self, program: Program) -> list[Row]:
        """With nothing allowed yet."""
        rows = []
        found = program.run(self.arrays, self.wide)
        for i, (name, x) in enumerate(zip(program.names, found, strict=True)):
            copies = versions(x)
            errors = [distance(copy, self.values[i]) for copy in copies]
            is_change, differ = self._sources[i] is not None, max(errors) > 2 * min(errors)
            rows.append(Row(name, max(errors), 0.0, self.sizes[i], is_change, differ))
        return rows

    def allow(self, rows: list[Row], bounds: np.ndarray) -> list[Row]:
        """Whole numbers must be equal."""
        return [
            row._replace(allowed=float(bound) if is_inexact(shape.dtype) else 0.0)
            for row, bound, shape in zip(rows, bounds, self.reference.shapes, strict=True)
        ]

    def _argument_behind(self, result: np.ndarray) -> int | None:
        """A step's new weights are its old ones, but for a change that may be very small."""
        if not self.reference.subject.holds_updates:
            return None
        start = result.ravel()[:32]
        distances = {
            i: distance(start, numbers(x.ravel()[:32]))
            for i, x in enumerate(self.arrays)
            if x.shape == result.shape and is_inexact(x.dtype)
        }
        if (nearest := min(distances, key=distances.__getitem__, default=None)) is None:
            return None
        is_near = distance(result, numbers(self.arrays[nearest])) < size_of(result) / 2
        return nearest if is_near else None

    def _changes(self, values: Sequence[np.ndarray], arrays: Sequence[Any]) -> list[np.ndarray]:
        with np.errstate(invalid="ignore"):
            return [
                x if source is None else np.nan_to_num(x - numbers(arrays[source]))
                for x, source in zip(values, self._sources, strict=True)
            ]


@dataclasses.dataclass(frozen=True)
class Judge:
    """`rtol` and `atol` are the user's. One widens the measured bounds, and both replace them."""

    rtol: float | None = None
    atol: float | None = None

    def __call__(self, program: Program, expected: Expected) -> Verdict:
        rows = expected.compare(program)
        if self.rtol is not None and self.atol is not None:
            return Verdict(expected.allow(rows, self._given(expected)))
        verdict = Verdict(self._within_rounding(rows, expected, _FLOAT32, _SURE))
        if not verdict.wrong and _float32_shows_all(program):
            return verdict
        if program.rounding_left > _FLOAT32:  # higher precision would decide nothing
            return self._as_exact(program, rows, expected)._replace(is_coarse=True)
        wide = self._in_higher_precision(program, expected.in_higher_precision())
        if wide.wrong or not verdict.wrong:
            return wide
        exactness = self._as_exact(program, rows, expected)
        return exactness if exactness.wrong else wide

    def again(self, program: Program, expected: Expected, earlier: Verdict) -> Verdict:
        """Looks for the same fault in another program, which saves one compilation."""
        if earlier.is_wide and program.rounding_left <= _FLOAT32:
            return self._in_higher_precision(program, expected.in_higher_precision())
        return self(program, expected)

    def _given(self, expected: Expected) -> np.ndarray:
        return (self.atol or 0) + (self.rtol or 0) * np.array(list(map(size_of, expected.values)))

    def _within_rounding(
        self, rows: list[Row], expected: Expected, unit: float, most: float, left: float = 0.0
    ) -> list[Row]:
        """`unit` is the size of one rounding, and `most` the share that no bound may exceed.

        `left` is a rounding that only the mesh has, and that shows even where one device has zeros.
        """
        kinds, whole = expected.largest_of_their_kinds(), list(map(size_of, expected.values))
        least = (
            2 * unit * np.array(expected.sizes) + _FINEST * (kinds + whole) + self._given(expected)
        )
        least += _MARGIN * left * kinds
        allowed = expected.allow(rows, least)
        if not any(row.is_wrong for row in allowed):
            return allowed
        return expected.allow(
            rows, least + np.minimum(_MARGIN * expected.noise(unit), most * kinds)
        )

    def _in_higher_precision(self, program: Program, expected: Expected) -> Verdict:
        """Rounding all but vanishes there, and a fault stays. Unlike a tie, it stays nearby too."""
        finest = _FINEST if np.dtype(np.float64) in _types_of(program) else _FLOAT32
        unit = max(finest, program.rounding_beside(expected.reference))

        def verdict(at: Expected) -> Verdict:
            most = max(_WIDEST, _MARGIN * unit)
            rows = self._within_rounding(at.compare(program), at, unit, most, program.rounding_left)
            return Verdict(rows, is_wide=True, is_coarse=unit > _FLOAT32)

        if not (here := verdict(expected)).wrong:
            return here
        nearby = expected.nearby(max(1e-4, 4 * unit), _DRAWS)
        if not is_finite(nearby) or (there := verdict(nearby)).wrong:
            return here
        return there

    def _as_exact(self, program: Program, rows: list[Row], expected: Expected) -> Verdict:
        """Whether, in its own precision, the mesh errs no more than one device does.

        A ReLU or a top-k within rounding of a tie may fall either way. So an error counts only if
        it comes at each of three nearby arguments.
        """
        unit = expected.reference.coarsest_rounding
        exact = expected.in_higher_precision().values
        rounding = np.maximum(list(map(distance, expected.values, exact)), expected.noise(unit))
        kinds = expected.largest_of_their_kinds() + list(map(size_of, expected.values))
        bounds = _MARGIN * (np.nan_to_num(rounding, posinf=0) + _FLOAT32 * kinds) + self._given(
            expected
        )
        for seed in (_DRAWS, _DRAWS + 1, None):
            rows = [
                row._replace(allowed=float(bound) if is_inexact(shape.dtype) else math.inf)
                for row, bound, shape in zip(rows, bounds, program.shapes, strict=True)
            ]
            if seed is None or not any(row.is_wrong for row in rows):
                break
            again = expected.nearby(unit, seed).compare(program)
            rows = [
                row._replace(error=min(row.error, new.error))
                for row, new in zip(rows, again, strict=True)
            ]
        return Verdict(rows, only_less_exact=True)


def is_finite(expected: Expected) -> bool:
    return first_undefined(expected) is None


def first_undefined(expected: Expected) -> Name | None:
    """Masked logits and some optimizers' records are infinite by design; a loss is not."""
    for name, x in zip(expected.reference.names, expected.values, strict=True):
        must_be_finite = name.kind in ("loss", "metric", "gradient of", "model state", "weight")
        if np.isnan(x).any() or (must_be_finite and np.isinf(x).any()):
            return name
    return None


def _types_of(program: Program) -> set[np.dtype]:
    """Of the real numbers in its arguments and results."""
    avals = [*program.jaxpr.in_avals, *program.jaxpr.out_avals]
    return {np.dtype(jnp.finfo(aval.dtype).dtype) for aval in avals if is_inexact(aval.dtype)}


def _float32_shows_all(program: Program) -> bool:
    """Half precision would hide a small fault, as would a small update; float64 asks for more."""
    is_float32 = _types_of(program) <= {np.dtype(np.float32)}
    return (
        is_float32 and program.coarsest_rounding == _FLOAT32 and not program.subject.holds_updates
    )
