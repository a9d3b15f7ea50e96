"""What stock Equinox layers need in order to run on one mesh after another."""

import contextlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
from jaxtyping import PyTree

from zoo._sharding import parts_of


def has_global_tables(model: PyTree) -> bool:
    return bool(parts_of(model, eqx.nn.RotaryPositionalEmbedding))


def build_global_tables(function: Callable[..., Any], *arguments: Any) -> None:
    """Traces a function without a mesh.

    `eqx.nn.RotaryPositionalEmbedding` keeps a table for the whole process. Built under a mesh, it
    would remember that one, and fail under any of another size.
    """
    # If the function needs its mesh, or is at fault, the real trace will say so.
    with contextlib.suppress(Exception), jax.set_mesh(None):
        eqx.filter_eval_shape(function, *arguments)
