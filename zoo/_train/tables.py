"""Finding a table among a batch's fields, which accumulation must not cut into microbatches."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
from jax.extend import core
from jaxtyping import PyTree

from zoo._base import UsageError
from zoo._sharding import lengths_of, path_name


class _Value(NamedTuple):
    field: str | None = None  # of which it is an elementwise function
    is_data: bool = False  # it comes from the batch or from chance, unlike a permutation of rows


def refuse_tables(program: core.Jaxpr, rows: PyTree) -> None:
    """Refuses a field in which the loss looks rows up, since a part of it would have other rows.

    `program` is the loss, of the rows and a key.
    """
    names = [path_name(keys) or "array" for keys, _ in jax.tree.leaves_with_path(rows)]
    inputs = [*(_Value(name, True) for name in names), _Value(None, True)]
    _follow(program, inputs, max(lengths_of(rows), default=0))


def _follow(program: Any, inputs: Sequence[_Value], longest: int) -> list[_Value]:
    known = dict(zip(program.invars, inputs, strict=True))

    def read(atom: Any) -> _Value:
        return _Value() if isinstance(atom, core.Literal) else known.get(atom, _Value())

    for equation in program.eqns:
        operands = list(map(read, equation.invars))
        if operands and operands[0].field and _looks_up_rows(equation, operands, longest):
            raise UsageError(
                f"The loss looks rows up in the batch's {operands[0].field}, as in a table, but "
                "accumulation cuts every field into microbatches. Keep a table out of the batch, "
                "and let the loss refer to it; or use accumulation_steps=1."
            )
        known.update(zip(equation.outvars, _results(equation, operands, longest), strict=True))
    return list(map(read, program.outvars))


def _looks_up_rows(equation: Any, operands: list[_Value], longest: int) -> bool:
    name, shape = equation.primitive.name, equation.invars[0].aval.shape
    if name == "gather":
        by_rows = tuple(equation.params["dimension_numbers"].start_index_map) == (0,)
        return by_rows and (operands[1].is_data or shape[0] < longest)
    if name in ("slice", "dynamic_slice"):
        return equation.outvars[0].aval.shape[0] < shape[0] < longest
    return False


def _results(equation: Any, operands: list[_Value], longest: int) -> list[_Value]:
    if equation.primitive.name == "sort":  # each operand is only put in another order
        return [_Value(None, operand.is_data) for operand in operands]
    for inner in core.jaxprs_in_params(equation.params):
        if (len(inner.invars), len(inner.outvars)) == (len(operands), len(equation.outvars)):
            given = list(map(_as, operands, equation.invars, inner.invars))
            return list(map(_as, _follow(inner, given, longest), inner.outvars, equation.outvars))
    arrays = [
        (x, atom) for x, atom in zip(operands, equation.invars, strict=True) if _size(atom) > 1
    ]
    is_data = any(operand.is_data for operand in operands)
    if len(arrays) != 1:
        return [_Value(None, is_data)] * len(equation.outvars)
    value, atom = arrays[0]
    return [_as(_Value(value.field, is_data), atom, out) for out in equation.outvars]


def _as(value: _Value, old: Any, new: Any) -> _Value:
    """It stays a field only while its shape does."""
    is_alike = getattr(old.aval, "shape", None) == getattr(new.aval, "shape", None)
    return value if is_alike else value._replace(field=None)


def _size(atom: Any) -> int:
    return getattr(atom.aval, "size", 0)
