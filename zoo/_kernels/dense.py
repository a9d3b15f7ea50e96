"""The product of a dense layer."""

from typing import Any

import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo._kernels.cpu.products import project_on_cpus
from zoo._kernels.precision.products import as_operand
from zoo._kernels.quantized.products import project_quantized
from zoo._kernels.quantized.weight import Quantized
from zoo._kernels.selector import select


def project(
    x: Float[Array, "*any in"], weight: Float[Array, "out in"] | Quantized, dtype: Any = None
) -> Float[Array, "*any out"]:
    """`x @ weight.T`, in the weight's precision, with a result of `dtype`."""
    if isinstance(weight, Quantized):
        return project_quantized(jnp.asarray(x, weight.dtype), weight, dtype or weight.dtype)
    form = select(plain=_reference, cpu=project_on_cpus, accelerator=_reference)
    rounded = as_operand(weight)
    if rounded.dtype != weight.dtype:
        dtype = dtype or weight.dtype
    return form(jnp.asarray(x, rounded.dtype), rounded, dtype)


def _reference(x: Array, weight: Array, dtype: Any) -> Array:
    return jnp.einsum("...i,oi->...o", x, weight, preferred_element_type=dtype)
