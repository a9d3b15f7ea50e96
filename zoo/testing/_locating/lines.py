"""Which operation of a faulty layer is to blame.

A healthy value is a copy, a slice or a term of one of one device's. So is many a value that is
made from some that are not, as with arithmetic on `axis_index`. Only those are suspected that stay
unrelated all the way to the wrong result.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from zoo.testing._locating.recording import Value
from zoo.testing._locating.relations import Likeness, Pool, Relation
from zoo.testing._rewriting import is_inexact
from zoo.testing._source import line_of
from zoo.testing._values import numbers

_SUMS = ("psum", "psum_invariant", "reduce_scatter")
_PASSING_ON = ("zoo_tap", "pvary", "convert_element_type", "broadcast_in_dim")
_NOT_SUMMED = (
    "Here each device makes only a term of one device's value. It is used without a psum or pmean "
    "to add up the terms."
)
_RANDOM = (
    "Randomness is the cause: the devices draw other bits here than one device does. Draw the "
    "whole array from one key outside the shard_map, and pass it in with its values' split."
)
_LAID_OUT = "Its devices' values are right. Look at how this shard_map's specs put them together."


class Blame(NamedTuple):
    value: Value
    reason: str
    misused: Value | None = None  # a term that it should not have been given


def blame(wrong: Value, one_device: Sequence[Value], likeness: Likeness, unrelated: str) -> Blame:
    """`unrelated` is what to say of a value that is like none of one device's."""
    pool = Pool((value.array for value in one_device), likeness)

    # New weights may be wrong by less than we can tell here. Their update is not.
    is_faint = pool.relation(wrong.array, 0) is not None
    faint = Pool([wrong.array] if is_faint else [], Likeness(1e-15))

    @functools.cache
    def relation(value: Value) -> Relation | None:
        if value.array is None or value.equation is None:
            return "copy"  # it lies outside the layer, and has been found right
        if is_faint and faint.relation(value.array, len(value.axes)):
            return None
        return pool.relation(value.array, len(value.axes))

    def terms_of(value: Value) -> list[Value]:
        terms = (x for x in value.operands if relation(x) == "term")
        return [x for x in terms if not _is_a_count(x) and not is_from_the_index(x)]

    @functools.cache
    def is_from_the_index(value: Value) -> bool:
        """Such offsets and masks are like nothing on one device, even when they are right."""
        if _is_real(value) or value.operation.startswith("random_"):
            return False
        return value.operation == "axis_index" or any(map(is_from_the_index, value.operands))

    def is_telling(value: Value) -> bool:
        if is_from_the_index(value):
            return value.operation not in _PASSING_ON and _is_miscut(value, one_device)
        return value.operation not in _PASSING_ON and value not in beside_the_index

    suspects = _unrelated_before(wrong, relation)
    beside_the_index: set[Value] = set()  # such as a local arange, to which an offset is added
    for value in reversed(suspects):
        if is_from_the_index(value) or value in beside_the_index:
            beside_the_index.update(x for x in value.operands if not _is_real(x))
    first = next(filter(is_telling, suspects), wrong)
    if first.operation.startswith(("random_", "threefry")):
        return Blame(first, _RANDOM)
    terms = terms_of(first)
    is_summed = any(operand.operation in _SUMS for operand in first.operands)
    is_late = bool(terms) and any(_is_summed_late(terms[0], first, x) for x in suspects)
    while terms and (earlier := terms_of(terms[0])):
        terms = earlier  # back to where it became one
    if terms and not is_summed and not is_late:
        return Blame(terms[0], _NOT_SUMMED)
    if first.operation == "shard_map" and first.operands[0].equation is not None:
        return Blame(first, _LAID_OUT)
    return Blame(first, unrelated, terms[0] if terms else None)


def _unrelated_before(wrong: Value, relation: Callable[[Value], Relation | None]) -> list[Value]:
    """Those of its own pass from which only unrelated values lead to it, in their order."""
    found, waiting = {wrong}, [wrong]
    while waiting:
        for operand in waiting.pop().operands:
            is_new = operand not in found and operand.is_backward == wrong.is_backward
            if is_new and relation(operand) is None:
                found.add(operand)
                waiting.append(operand)
    return sorted(found, key=lambda value: value.order)


def _is_miscut(value: Value, one_device: Sequence[Value]) -> bool:
    """Whether it should be a slice of what one device has on that line, as positions should.

    Slices that have been passed on round a ring will do.
    """
    each = numbers(value.array).reshape(math.prod(value.array.shape[: len(value.axes)]), -1)
    wholes = [
        numbers(x.array).reshape(each.shape)
        for x in one_device
        if (x.operation, np.size(x.array)) == (value.operation, each.size)
        and line_of(x.equation) == line_of(value.equation)
    ]
    turned = [np.roll(each, turn, 0) for turn in range(len(each))]
    is_cut = each.shape[1] > 1 and bool(wholes)
    return is_cut and not any(np.array_equal(whole, x) for whole in wholes for x in turned)


def _is_real(value: Value) -> bool:
    return value.array is None or is_inexact(value.array.dtype)


def _is_a_count(value: Value) -> bool:
    """A device's size is a term of the whole size, but nobody adds those up."""
    x = numbers(value.array).ravel()
    return bool(np.all(x == x[:1]) and np.all(x == np.round(x)))


def _is_summed_late(term: Value, use: Value, later: Value) -> bool:
    """Whether the term is worked on element by element, and only then added up."""
    if later.operation not in _SUMS:
        return False
    return np.size(term.array) == np.size(use.array) == np.size(later.operands[0].array)
