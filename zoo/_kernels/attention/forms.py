"""Attention over queries, keys and values that are already projected: the choice of its form."""

from typing import Literal

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from zoo._base import UsageError
from zoo._kernels.attention.blockwise import attend_blockwise
from zoo._kernels.attention.by_heads import axes_for_heads
from zoo._kernels.attention.dense import (
    Keys,
    Queries,
    attend_densely,
    attend_on_cpus,
    zero_where_blind,
)
from zoo._kernels.attention.vendors import FUSED, attend_by_vendor, vendor_for
from zoo._kernels.attention.visibility import Visibility
from zoo._kernels.marks import kernel_named
from zoo._kernels.precision.products import as_operand
from zoo._kernels.selector import current_form, fused_kernels_allowed

Implementation = Literal["portable", "xla", "cudnn", "splash"] | None

BLOCKWISE = "blockwise"
LONGEST_DENSE = 1024  # queries; beyond, the scores are never held whole


def check_implementation(implementation: object) -> None:
    if implementation not in (None, "portable", "xla", *FUSED):
        raise UsageError(
            f'implementation is {implementation!r}. Choose "splash" for TPUs, "cudnn" for NVIDIA '
            'GPUs, "portable", or None for the best that works.'
        )


def is_fused(implementation: Implementation) -> bool:
    return implementation in FUSED and fused_kernels_allowed()


def _operands(q: Queries, k: Keys, v: Keys) -> list[Keys]:
    return [as_operand(x.astype(jnp.result_type(q, k, v))) for x in (q, k, v)]


def fuses_over_context(
    q: Queries, k: Keys, visibility: Visibility, asked: Implementation, soft_cap: float | None
) -> bool:
    """Whether `attend` gives each device of `context` some heads, for a vendor's kernel."""
    q, k, _ = _operands(q, k, k)
    return "context" in axes_for_heads(q.shape[1]) and bool(
        vendor_for(asked, q, k, visibility, soft_cap)
    )


def attend(
    q: Queries,
    k: Keys,
    v: Keys,
    visibility: Visibility,
    implementation: Implementation = None,
    soft_cap: float | None = None,
    sinks: Float[Array, " heads"] | None = None,
) -> Queries:
    """Each query's mean of the values that it sees, weighted by softmax. With none, zeros."""
    dtype, (q, k, v) = jnp.result_type(q, k, v), _operands(q, k, v)
    if sinks is None:
        return _attend(q, k, v, visibility, implementation, soft_cap).astype(dtype)
    if len(q) <= LONGEST_DENSE or current_form() == "reference":  # no other form has sinks
        return attend_densely(q, k, v, visibility, soft_cap, sinks=sinks).astype(dtype)
    with kernel_named(BLOCKWISE):
        return attend_blockwise(q, k, v, visibility, soft_cap, sinks).astype(dtype)


def _attend(
    q: Queries,
    k: Keys,
    v: Keys,
    visibility: Visibility,
    implementation: Implementation,
    soft_cap: float | None,
) -> Queries:
    form = current_form()
    if form == "reference":
        return attend_densely(q, k, v, visibility, soft_cap)
    if vendor := vendor_for(implementation, q, k, visibility, soft_cap):
        return attend_by_vendor(vendor, q, k, v, visibility, soft_cap)
    if implementation != "xla" and len(q) > LONGEST_DENSE:
        with kernel_named(BLOCKWISE):
            return attend_blockwise(q, k, v, visibility, soft_cap)
    if implementation != "xla" and form == "plain":
        return attend_densely(q, k, v, visibility, soft_cap)
    if implementation != "xla" and form == "cpu":
        with kernel_named("whole scores, in bands"):
            return attend_on_cpus(q, k, v, visibility, soft_cap)
    # JAX's function has no soft cap, and would round float64 scores to float32.
    if soft_cap is not None or q.dtype == jnp.float64:
        return attend_densely(q, k, v, visibility, soft_cap)
    with kernel_named("whole scores, by jax.nn.dot_product_attention"):
        return _dot_product_attention(q, k, v, visibility)


def _dot_product_attention(q: Queries, k: Keys, v: Keys, visibility: Visibility) -> Queries:
    pattern = visibility.pattern
    if len(q) == len(k) and visibility.segments is None and pattern.window is None:
        return jax.nn.dot_product_attention(q, k, v, is_causal=pattern.causal, implementation="xla")
    seen = visibility.matrix(len(q), len(k))
    out = jax.nn.dot_product_attention(q, k, v, mask=seen[None], implementation="xla")
    return out if visibility.segments is None else zero_where_blind(out, seen)
