"""A batch of caches, in which an array that is the same for every row is kept once.

So a layer's count of its tokens stays one number, and writing at it needs no scatter.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
from jaxtyping import Array, PyTree

from zoo._parallel import BATCH_AXIS
from zoo._sharding import constrain_batch


class Rows(NamedTuple):
    """Two halves of one tree, as from `eqx.partition`."""

    own: PyTree  # with a leading axis for the rows
    shared: PyTree

    def tree(self) -> PyTree:
        return eqx.combine(self.own, self.shared)

    def replaced(self, tree: PyTree) -> "Rows":
        """`tree`, in halves as this is."""
        marks = jax.tree.map(lambda _: True, self.own), jax.tree.map(lambda _: False, self.shared)
        return Rows(*eqx.partition(tree, eqx.combine(*marks)))


def map_rows(function: Callable[..., tuple[PyTree, Rows]], *inputs: PyTree) -> tuple[PyTree, Rows]:
    """As `zoo.batched(function)(*inputs)`."""
    mapped = jax.vmap(function, out_axes=(0, Rows(0, None)), axis_name=BATCH_AXIS)
    out, rows = mapped(*constrain_batch(inputs))
    return constrain_batch(out), rows._replace(own=constrain_batch(rows.own))


def differs_by_row(tree: PyTree, step: Callable[[PyTree], PyTree], row: Array) -> PyTree[bool]:
    """Inside `map_rows`: which arrays depend on the row, now or after any number of steps."""
    found = []

    @jax.custom_batching.custom_vmap
    def probe(tree: PyTree, row: Array) -> Array:
        return row

    @probe.def_vmap
    def note(size: int, is_mapped: Any, tree: PyTree, row: Array) -> tuple[Array, bool]:
        found.append(is_mapped[0])
        return row, True

    # For a loop, JAX works that out. Nothing uses this one, so it is never compiled.
    probe(jax.lax.while_loop(lambda _: False, step, tree), row)
    return found[0]
