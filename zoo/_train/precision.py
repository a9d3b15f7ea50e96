"""A model as it computes in another precision."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from zoo._base import MethodWrapper, inherits, marked
from zoo._kernels import widened
from zoo._sharding import walk


@dataclasses.dataclass(frozen=True)
class _WideInput(MethodWrapper):
    """Equinox's BatchNorm needs its input in the precision of its statistics, which is float32."""

    def wrap(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(layer: Any, x: Array, *more: Any, **options: Any) -> tuple[Array, eqx.nn.State]:
            y, state = method(layer, widened(x), *more, **options)
            return y.astype(x.dtype), state

        return call if name == "__call__" else method


def _is_stock_batch_norm(node: Any) -> bool:
    return inherits(node, eqx.nn.BatchNorm, "__call__")


def _with_wide_statistics(node: Any) -> Any:
    return marked(node, precision=_WideInput()) if _is_stock_batch_norm(node) else node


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
