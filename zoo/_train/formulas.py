"""Telling whether a program on stacked arrays gives what another does on their layers.

Each array is replaced by a fingerprint of its formula, or with layer axes by one for each layer. A
sum's fingerprint is the sum of its terms', so the order of a norm's terms is of no account.
"""

import hashlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from jax.extend import core

Formula = np.ndarray  # of whole numbers
_MODULUS = 2**48

_ELEMENTWISE = {
    *("sub", "mul", "div", "neg", "abs", "sign", "max", "min", "clamp", "select_n", "conj", "real"),
    *("imag", "sqrt", "rsqrt", "square", "pow", "integer_pow", "exp", "expm1", "log", "log1p"),
    *("tanh", "atan2", "eq", "ne", "lt", "le", "gt", "ge", "and", "or", "not", "is_finite"),
}
_COPIES = ("convert_element_type", "copy", "copy_p", "sharding_constraint", "stop_gradient")
_CALLS = ("jit", "pjit", "custom_jvp_call", "closed_call")


class MixesLayersError(Exception):
    """The program does something to a stacked array that may not be the same for each layer."""


def fingerprint(*parts: Any) -> int:
    digest = hashlib.blake2b(repr(parts).encode(), digest_size=6).digest()
    return int.from_bytes(digest)


def formulas(program: Any, inputs: Sequence[Formula]) -> list[Formula]:
    """Of the program's outputs."""
    opened = getattr(program, "jaxpr", program)
    known = dict(zip(opened.invars, inputs, strict=True))
    known.update(
        zip(opened.constvars, map(_of_constant, getattr(program, "consts", ())), strict=True)
    )

    def read(atom: Any) -> Formula:
        return _of_constant(atom.val) if isinstance(atom, core.Literal) else known[atom]

    for equation in opened.eqns:
        results = _results(equation, list(map(read, equation.invars)))
        known.update(zip(equation.outvars, map(_as_formula, results), strict=True))
    return list(map(read, opened.outvars))


def _as_formula(x: Any) -> Formula:
    return np.asarray(x, np.int64) % _MODULUS


def _of_constant(value: Any) -> Formula:
    try:
        return _as_formula(fingerprint(np.asarray(value).tobytes()))
    except TypeError:  # a key, or a traced value
        return _as_formula(fingerprint(id(value)))


def _elementwise(label: Any, *operands: Formula) -> Formula:
    of_layer = np.vectorize(lambda *each: fingerprint(label, *map(int, each)), [np.int64])
    return of_layer(*operands)


def _results(equation: Any, operands: list[Formula]) -> list[Any]:
    name, params = equation.primitive.name, equation.params
    if name in _CALLS:
        return formulas(params.get("jaxpr") or params["call_jaxpr"], operands)
    if name == "cond":
        branches = [formulas(branch, operands[1:]) for branch in params["branches"]]
        return [_elementwise(name, operands[0], *each) for each in zip(*branches, strict=True)]
    if name in _COPIES or (name == "broadcast_in_dim" and not equation.invars[0].aval.shape):
        return operands[:1]
    if name == "add":
        return [operands[0] + operands[1]]
    if name in _ELEMENTWISE:
        return [_elementwise((name, params.get("y")), *operands)]
    shapes = [atom.aval.shape for atom in equation.invars]
    if name == "reduce_sum" and len(params["axes"]) == len(shapes[0]):
        return [np.sum(_elementwise((name, shapes[0][operands[0].ndim :]), operands[0]))]
    if any(operand.ndim for operand in operands):
        raise MixesLayersError
    described = fingerprint(name, params, shapes, *(operand.item() for operand in operands))
    return [fingerprint(described, i) for i in range(len(equation.outvars))]
