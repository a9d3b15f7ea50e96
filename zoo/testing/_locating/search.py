"""Finding the first value that differs from one device's, and saying whose it is."""

import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from zoo.testing._judge import Expected, Row, Verdict
from zoo.testing._locating.lines import Blame, blame
from zoo.testing._locating.recording import Opened, Recording, Value
from zoo.testing._locating.relations import Likeness
from zoo.testing._locating.taps import Watcher
from zoo.testing._mismatch import Direction
from zoo.testing._program import Program, Subject, Trial
from zoo.testing._source import line_of
from zoo.testing._values import numbers, size_of

_PASSES = {
    "forward": "in the forward pass",
    "backward": "in the backward pass",
    "update": "in its update",
}


class Fault(NamedTuple):
    message: str
    layer: str | None = None
    direction: Direction | None = None
    source: str | None = None


class Departure(NamedTuple):
    """A value that is wrong, although those before it are right."""

    value: Value
    owner: str | None  # the module whose own code made it; None outside any
    what: str


class Side:
    """One of the two programs, with taps."""

    def __init__(
        self, subject: Subject, function: Any, trial: Trial, arrays: Sequence[Any], wide: bool
    ):
        watcher = Watcher()
        self.program, self.wide = Program(subject, function, trial, watcher), wide
        self.arrays = self.program.widened(arrays) if wide else arrays
        self.layers_in = functools.cache(watcher.layers_in)
        self._opened: dict[Any, Opened] = {}
        self.record(lambda value: False)

    def record(self, keeps: Callable[[Value], bool]) -> None:
        self.values: list[Value] = []  # frees the last recording's
        recording = Recording(self.program.trial.mesh, keeps, self._opened)
        with self.program.running(self.wide):
            results = recording.of(self.program.rewritten(self.wide).jaxpr, self.arrays)
        self.values, self.results = (
            recording.values,
            dict(zip(self.program.names, results, strict=True)),
        )

    def kept(self) -> list[Value]:
        return [value for value in self.values if value.array is not None]

    def layer_of(self, names: str, outer: int = 0) -> str | None:
        layers = self.layers_in(names)
        return layers[-1 - outer] if len(layers) > outer else None

    def taps(self) -> Iterator[tuple[Any, Value]]:
        """Each with a key, which the other program's taps at the same place share."""
        for value in self.values:
            if (tap := value.tap) and (tap.side != "weight" or tap.is_backward):
                yield (self.layer_of(value.names), tap), value


def locate(program: Program, expected: Expected, verdict: Verdict) -> Fault:
    """In higher precision, unless the fault shows only without it."""
    subject, wrong = program.subject, verdict.wrong
    subject = subject.only(wrong[0].name.kind) if subject.only else subject
    wide = not verdict.only_less_exact
    one = Side(subject, subject.reference, Trial.of_reference(), expected.arrays, wide)
    # The reference kernels compute the very values that one device does, so they come first.
    for kernels in dict.fromkeys(["reference", program.trial.kernels]):
        trial = program.trial._replace(kernels=kernels)
        many = Side(subject, subject.function, trial, expected.arrays, wide)
        likeness = _likeness(many, one)
        if first := _first_departure(many, one, wrong, likeness):
            return _fault(first, _blame(first, many, one, likeness), many)
    return Fault(
        "Run one at a time, the operations give one device's values. So look at what the compiler "
        "made of them, with zoo.explain, and try another version of JAX."
    )


def _likeness(many: Side, one: Side) -> Likeness:
    if many.wide:
        unit = many.program.rounding_beside(one.program)
        share = max(1e-9, min(30 * unit, 0.02))
    else:
        share = min(500 * one.program.coarsest_rounding, 0.1)
    return Likeness(share, starts=many.program.subject.starts)


def _first_departure(
    many: Side, one: Side, wrong: Sequence[Row], likeness: Likeness
) -> Departure | None:
    results = list(_wrong_results(many, one, wrong))
    copies = list(itertools.islice(_unequal_copies(many, likeness), 1))
    if not results and not copies:
        return None
    taps = itertools.islice(_wrong_taps(many, one, likeness), 1)
    # A program may hand over its loss last of all, but that comes before any gradient.
    return min([*copies, *taps, *results], key=lambda x: (x.value.follows_backward, x.value.order))


def _wrong_results(many: Side, one: Side, wrong: Sequence[Row]) -> Iterator[Departure]:
    exact = Likeness(1e-13 if many.wide else 1e-6)
    for row in (row for row in wrong if row.name in many.results):
        value = many.results[row.name]
        if exact.departure(numbers(value.array), numbers(one.results[row.name].array)):
            what = f"the change of the {row.name}" if row.is_change else f"the {row.name}"
            share = _percent(row.error / (row.size or row.error))
            yield Departure(value, many.layer_of(value.home), f"{what} differs by {share}")


def _wrong_taps(many: Side, one: Side, likeness: Likeness) -> Iterator[Departure]:
    """A module may be called several times, so a value is right if it is like any of its taps."""
    expected = collections.defaultdict(list)
    largest: dict[bool, float] = collections.defaultdict(float)
    for key, value in one.taps():
        expected[key].append(x := numbers(value.array))
        largest[value.is_backward] = max(largest[value.is_backward], size_of(x))
    # A gradient that is zero but for rounding has no size of its own.
    rounding = 1e-13 if many.wide else 1e-3 * likeness.share
    for (layer, tap), value in many.taps():
        near = dataclasses.replace(likeness, floor=rounding * largest[value.is_backward])
        shares = [near.departure(numbers(value.array), x) for x in expected[layer, tap]]
        if share := min((x for x in shares if x is not None), default=0):
            is_leaving = (tap.side == "output") != tap.is_backward
            if not is_leaving:
                what = f"the {'gradient' if tap.is_backward else 'input'} that it gives "
                what += layer or "the model"
            elif tap.is_backward:
                what = f"the gradient of its {tap.place if tap.side == 'weight' else 'input'}"
            else:
                what = "its output"
            owner = layer if is_leaving else many.layer_of(value.names, outer=1)
            yield Departure(value, owner, f"{what} differs by {_percent(share)}")


def _unequal_copies(many: Side, likeness: Likeness) -> Iterator[Departure]:
    for value in many.values:
        if value.copies is not None:
            first, *others = map(np.asarray, numbers(value.copies))
            if share := max(likeness.departure(x, first) or 0 for x in others):
                what = f"its devices differ by {_percent(share)} on a value that they should share"
                yield Departure(value, many.layer_of(value.home), what)


def _blame(first: Departure, many: Side, one: Side, likeness: Likeness) -> Blame:
    """Both programs run again, and now keep the values of the faulty module."""
    many.record(lambda value: many.layer_of(value.home) == first.owner)
    inside = {many.layer_of(value.names) for value in many.kept() if not value.tap}
    inside.add(first.owner)
    one.record(lambda value: one.layer_of(value.names) in inside)
    kinds = "copy" if many.program.trial.mesh.size == 1 else "copy, slice or term"
    unrelated = f"This is the first value that is no {kinds} of {many.program.subject.baseline}."
    own = [
        value
        for value in one.kept()
        if not value.tap or inside & {one.layer_of(value.names), one.layer_of(value.names, outer=1)}
    ]
    return blame(many.values[first.value.order], own, likeness, unrelated)


def _fault(first: Departure, blamed: Blame, many: Side) -> Fault:
    subject = many.program.subject
    direction: Direction = "update" if blamed.value.follows_backward else "forward"
    direction = "backward" if blamed.value.is_backward else direction
    layer = first.owner
    if blamed.value.axes:  # a module inside the shard_map is to blame, unless it was given a term
        ends = [many.layers_in(x.names) for x in (blamed.value, blamed.misused or blamed.value)]
        layer = next((name for name in reversed(ends[0]) if name in ends[1]), None)
    if layer is not None and direction == "update":  # a module that takes a gradient of its own
        direction = "forward"
    if layer:
        title = layer
    elif layer is None and "zoo_update" in first.value.names:
        layer, title, direction = "optimizer", "The optimizer", "update"
    else:
        layer = subject.outside if layer is None else "model"
        title = f"The {layer}"
        direction = "forward" if (layer, direction) == ("loss", "update") else direction
    given = "its inputs and the gradient that it gets" if direction == "backward" else "its inputs"
    message = (
        f"{title} {subject.accusation} on {many.program.trial.briefly()}, {_PASSES[direction]}: "
        f"{given} agree with {subject.baseline}, and {first.what}."
    )
    if (line := line_of(blamed.value.equation)) is None:
        return Fault(message, layer, direction)
    return Fault(f"{message}\n{line.quoted()}\n{blamed.reason}", layer, direction, str(line))


def _percent(share: float) -> str:
    if not np.isfinite(share):
        return "NaN or infinity"
    return f"{100 * share:.0f}%" if share >= 0.1 else f"{100 * share:.2g}%"
