"""JAX primitives that only steer transformations.

Each stands for `function(*operands)`. Running, compiling or differentiating one expands it into
ordinary operations, which keeps every order of transformations right.

Their rules go into JAX's interpreter tables, which are less stable than the rest of it. So each is
made when it is first used, and `import zoo` and the plain layers need none of those tables.
"""

from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, mlir
from jaxtyping import Array

_PRIMITIVES: set[core.Primitive] = set()


def new_primitive(name: str) -> core.Primitive:
    """The caller adds its rules for shapes, batching and transposition."""
    primitive = core.Primitive(name)
    primitive.def_impl(_expand)
    ad.primitive_jvps[primitive] = _differentiate
    mlir.register_lowering(primitive, mlir.lower_fun(_expand, multiple_results=False))
    _PRIMITIVES.add(primitive)
    return primitive


def _expand(*operands: Array, function: Callable[..., Array], **_: Any) -> Array:
    return function(*operands)


def _differentiate(primals: Any, tangents: Any, *, function: Callable[..., Array], **_: Any) -> Any:
    moving = [i for i, tangent in enumerate(tangents) if type(tangent) is not ad.Zero]

    def of_moving(*values: Array) -> Array:
        operands = list(primals)
        for i, value in zip(moving, values, strict=True):
            operands[i] = value
        return function(*operands)

    return jax.jvp(of_moving, [primals[i] for i in moving], [tangents[i] for i in moving])


def function_of(equation: core.JaxprEqn) -> Callable[..., Array] | None:
    """What the equation stands for, if its primitive is one of these."""
    return equation.params["function"] if equation.primitive in _PRIMITIVES else None


def jaxprs_in(equation: core.JaxprEqn) -> list[core.Jaxpr]:
    """The programs inside an equation, whether its primitive is JAX's or one of ours."""
    if equation.primitive not in _PRIMITIVES:
        return list(core.jaxprs_in_params(equation.params))
    avals: list[Any] = [variable.aval for variable in equation.invars]
    shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in avals]
    with jax.sharding.use_abstract_mesh(avals[0].sharding.mesh):
        return [jax.make_jaxpr(equation.params["function"])(*shapes).jaxpr]


def varying_axes(x: Array) -> frozenset[str]:
    """Inside a `shard_map` that checks types: the axes along which devices hold different data."""
    return jax.typeof(x).manual_axis_type.varying
