"""Rounding the operands of every product in a program, whoever wrote it.

The program is traced, and each product gets casts around it. No other value changes its type, so
loops and branches need no care. Its gradient has been taken by then, so nor do custom derivatives.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.extend import core
from jaxtyping import Array

from zoo._kernels.selector import platform

T = TypeVar("T")

# Part of the key of JAX's caches, so a function is traced again for each precision.
_precision = jax.make_user_context(default_value=None)
_MATRIX_PRODUCTS = ("dot_general", "ragged_dot_general")
_CONVOLUTION = "conv_general_dilated"
_UNSPECIFIED = (None, (jax.lax.Precision.DEFAULT, jax.lax.Precision.DEFAULT))


def is_half(dtype: Any) -> bool:
    return dtype is not None and jnp.dtype(dtype) in (jnp.bfloat16, jnp.float16)


def as_operand(x: Array) -> Array:
    """Rounded, within `with_rounded_products`. For a kernel whose products that cannot see."""
    if _precision.value is None or not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    return x.astype(_precision.value)


def with_rounded_products(function: Callable[[], T], dtype: Any) -> T:
    """`function()`, with the operands of its matrix products and convolutions in `dtype`.

    A product that names its `precision` is left alone.
    """
    with _precision(np.dtype(dtype)), jax.default_matmul_precision(None):
        program, shapes, rest = eqx.filter_make_jaxpr(function)()
    arrays = core.jaxpr_as_fun(_rewritten(program, np.dtype(dtype)))()
    return eqx.combine(jax.tree.unflatten(jax.tree.structure(shapes), arrays), rest)


def _rewritten(x: Any, dtype: np.dtype) -> Any:
    """A program, or any parameter of an equation, which may hold programs."""
    if type(x) is tuple:
        return tuple(_rewritten(each, dtype) for each in x)
    if isinstance(x, core.Jaxpr):
        return x.replace(eqns=[new for old in x.eqns for new in _equations_for(old, dtype)])
    if isinstance(x, core.ClosedJaxpr):
        return x.replace(jaxpr=_rewritten(x.jaxpr, dtype))
    return x


def _equations_for(equation: core.JaxprEqn, dtype: np.dtype) -> list[core.JaxprEqn]:
    if _is_wide_product(equation):
        return _rounded(equation, dtype)
    has_programs = any(core.jaxprs_in_params(equation.params))
    if not has_programs or equation.primitive.name == "pallas_call":  # which picks its own types
        return [equation]
    params = {name: _rewritten(x, dtype) for name, x in equation.params.items()}
    return [equation.replace(params=params)]


def _is_wide_product(equation: core.JaxprEqn) -> bool:
    name = equation.primitive.name
    if name not in (*_MATRIX_PRODUCTS, _CONVOLUTION):
        return False
    operands: list[Any] = [x.aval for x in equation.invars[:2]]
    if equation.params["precision"] not in _UNSPECIFIED:
        return False
    if not all(jnp.issubdtype(x.dtype, jnp.floating) for x in operands):
        return False
    if all(x.dtype.itemsize < 4 for x in operands):
        return False
    if name != "dot_general":
        return True
    # An outer product, as of times and frequencies, adds nothing up, and would gain no speed.
    (summed, _), _ = equation.params["dimension_numbers"]
    return math.prod(operands[0].shape[dim] for dim in summed) > 1


def _lacks_mixed_products() -> bool:
    """On a CPU, JAX 0.10 cannot run some shapes of product from bfloat16 to float32."""
    return platform() == "cpu" and jax.__version__.startswith("0.10.")


def _rounded(product: core.JaxprEqn, dtype: np.dtype) -> list[core.JaxprEqn]:
    def variable(like: Any, dtype: np.dtype = dtype) -> core.Var:
        return core.Var(like.aval.update(dtype=dtype, weak_type=False))

    def cast(source: Any, target: Any) -> core.JaxprEqn:
        params = {"new_dtype": target.aval.dtype, "weak_type": False, "sharding": None}
        primitive = jax.lax.convert_element_type_p
        return product.replace(
            primitive=primitive, params=params, invars=[source], outvars=[target]
        )

    wide, (result,) = product.invars[:2], product.outvars
    narrow = list(map(variable, wide))
    casts, operands = list(map(cast, wide, narrow)), [*narrow, *product.invars[2:]]
    if product.primitive.name == "dot_general" and _lacks_mixed_products():
        again = [variable(x, result.aval.dtype) for x in narrow]  # type: ignore[attr-defined]
        return [*casts, *map(cast, narrow, again), product.replace(invars=[*again])]
    if product.primitive.name in _MATRIX_PRODUCTS:
        params = product.params | {"preferred_element_type": result.aval.dtype}  # type: ignore[attr-defined]
        return [*casts, product.replace(invars=operands, params=params)]
    # cuDNN has no convolution from half precision to float32.
    params, half = product.params | {"preferred_element_type": None}, variable(result)
    return [
        *casts,
        product.replace(invars=operands, outvars=[half], params=params),
        cast(half, result),
    ]
