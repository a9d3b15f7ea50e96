"""A model as it computes in another precision."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from zoo._kernels.broadcast import widened
from zoo._sharding.annotations import walk


class _WideBatchNorm(eqx.nn.BatchNorm):
    """Equinox's layer needs its input in the precision of its statistics, which stay in float32."""

    def __call__(  # type: ignore[override]
        self, x: Array, state: eqx.nn.State, **options: Any
    ) -> tuple[Array, eqx.nn.State]:
        y, state = super().__call__(widened(x), state, **options)
        return y.astype(x.dtype), state


def _is_stock_batch_norm(node: Any) -> bool:
    return type(node) is eqx.nn.BatchNorm


def _with_wide_statistics(node: Any) -> Any:
    if not _is_stock_batch_norm(node):
        return node
    wide = object.__new__(_WideBatchNorm)
    vars(wide).update(vars(node))
    return wide


def cast_weights(model: PyTree, dtype: Any) -> PyTree:
    """Casts floating-point weights, and leaves stored statistics as they are."""
    leaves = [
        leaf.value.astype(dtype)
        if eqx.is_array(leaf.value)
        and jnp.issubdtype(leaf.value.dtype, jnp.floating)
        and not leaf.is_state
        else leaf.value
        for leaf in walk(model)
    ]
    cast = jax.tree.unflatten(jax.tree.structure(model), leaves)
    return jax.tree.map(_with_wide_statistics, cast, is_leaf=_is_stock_batch_norm)
