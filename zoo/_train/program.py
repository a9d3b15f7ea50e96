"""Dispatching a step for one structure of state.

Calling an `eqx.filter_jit` function waits for its result and flattens the modules several times.
So the filtered step is traced once, into `jax.jit` entry points that take flat lists of arrays.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, Int, PyTree, UInt

from zoo._kernels import step_loop
from zoo._sharding import (
    array_shardings,
    arrays_in,
    batch_sharding,
    check_alive,
    is_shaped,
    place_copies,
    put,
    shape_of,
    weights_in,
    with_arrays,
)
from zoo._train.metrics import Metrics
from zoo._train.pace import Pace
from zoo._train.state import TrainState
from zoo._train.step import Step
from zoo.nn import build_global_tables, has_global_tables

# One dispatch takes up to this many steps and bytes of input.
_MOST_STEPS = 64
_MOST_BYTES = 2**23


def flatten(state: TrainState) -> tuple[list[Any], Hashable]:
    """The arrays, and everything else that a compiled step depends on."""
    leaves, structure = jax.tree.flatten(state)
    arrays, rest = [], []
    for leaf in leaves:
        if is_shaped(leaf):
            arrays.append(leaf)
            rest.append(leaf.shape)  # a tuple is never a leaf
        else:
            rest.append(leaf)
    return arrays, (structure, tuple(rest))


class Program:
    def __init__(self, step: Step, state: TrainState, donate: bool):
        self.mesh, self.partition, self.donate = step.mesh, step.partition, donate
        signature: Any = flatten(state)[1]
        self._structure, self._rest = signature
        self.shardings = array_shardings(state, self.mesh)
        # The arrays of the loss, such as a teacher's, are arguments, or they would be compiled in.
        self._of_loss = arrays_in(step.loss_fn)
        self._loss_shardings = array_shardings(step.loss_fn, self.mesh) if self._of_loss else []

        def holding(arrays: list[Array]) -> Step:
            if not arrays:
                return step
            return dataclasses.replace(step, loss_fn=with_arrays(step.loss_fn, arrays))

        self._train = eqx.filter_jit(lambda held, *given: holding(held).train(*given))
        self._evaluate = eqx.filter_jit(lambda held, *given: holding(held).evaluate(*given))
        self._loops = _gains_from_a_loop(state, self.mesh)
        self.pace = Pace()
        self._has_tables = has_global_tables(state.model)
        self._tables_built: set[Hashable] = set()
        whole = NamedSharding(self.mesh, PartitionSpec())

        def compiled(function: Callable[..., Any]) -> Any:
            donated = (0,) if donate else ()
            return jax.jit(function, donate_argnums=donated, out_shardings=(self.shardings, whole))

        self._one, self._many = compiled(self._step), compiled(self._steps)
        self._measures = jax.jit(self._evaluation, out_shardings=whole)

    @functools.cached_property
    def _held(self) -> list[Array]:
        return list(map(put, self._of_loss, self._loss_shardings))

    def one(self, arrays: list[Array], batch: PyTree) -> tuple[list[Array], Metrics]:
        return self._one(arrays, batch, self._held)

    def many(self, arrays: list[Array], batches: PyTree, count: Any) -> tuple[list[Array], Metrics]:
        return self._many(arrays, batches, count, self._held)

    def evaluate(self, arrays: list[Array], batch: PyTree, index: Any) -> tuple[Array, Metrics]:
        return self._measures(arrays, batch, index, self._held)

    def unflatten(self, arrays: list[Any]) -> TrainState:
        rest = iter(arrays)
        return self._structure.unflatten(
            [next(rest) if type(x) is tuple else x for x in self._rest]
        )

    def place(self, arrays: list[Any]) -> list[Array]:
        """Copies any array that is elsewhere, or that would be donated twice."""
        check_alive(arrays)
        seen, stray = set(), []
        for i, (x, sharding) in enumerate(zip(arrays, self.shardings, strict=True)):
            if id(x) in seen or getattr(x, "sharding", None) != sharding:
                stray.append(i)
            seen.add(id(x))
        if stray:
            arrays = list(arrays)
            wanted = [self.shardings[i] for i in stray]
            copies = place_copies([arrays[i] for i in stray], wanted, self.mesh)
            for i, copy in zip(stray, copies, strict=True):
                arrays[i] = copy
        return arrays

    def prepare_for(self, arrays: list[Any], batch: PyTree) -> None:
        """Call this, outside the mesh, before a batch may be traced."""
        if self._has_tables and (signature := batch_signature(batch)) not in self._tables_built:
            self._tables_built.add(signature)
            shapes = jax.tree.map(shape_of, (arrays, batch, np.uint32(0), self._of_loss))
            build_global_tables(self._evaluation, *shapes)

    def trace(self, arrays: list[Any], batch: PyTree) -> jax.stages.Traced:
        """Traces one step from the shapes of its arguments."""

        def abstract(x: Any, sharding: NamedSharding) -> jax.ShapeDtypeStruct:
            return jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding)

        self.prepare_for(arrays, batch)
        batch = jax.tree.map(lambda x: abstract(x, batch_sharding(x.shape, self.mesh)), batch)
        with jax.set_mesh(self.mesh):
            held = list(map(abstract, self._of_loss, self._loss_shardings))
            return self._one.trace(list(map(abstract, arrays, self.shardings)), batch, held)

    def capacity(self, batch: PyTree) -> int:
        """How many steps on batches like this one fit in a dispatch.

        A loop may round otherwise than a single step. So this rests on shapes, not clocks, and
        every host and run makes the same choice.
        """
        size = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(batch))
        most = min(_MOST_STEPS, _MOST_BYTES // max(size, 1))
        return most if self._loops and most >= 4 else 1

    def _step(
        self, arrays: list[Array], batch: PyTree, held: list[Array]
    ) -> tuple[list[Array], Metrics]:
        state, metrics = self._train(held, self.unflatten(arrays), batch)
        return flatten(state)[0], metrics

    def _steps(
        self, arrays: list[Array], batches: PyTree, count: Int[Array, ""], held: list[Array]
    ) -> tuple[list[Array], Metrics]:
        """Steps on the first `count` of the stacked batches, so one program serves any count."""

        def step(i: Any, arrays: list[Array]) -> tuple[list[Array], Metrics]:
            return self._step(arrays, jax.tree.map(lambda x: x[i], batches), held)

        def body(i: Array, carry: tuple[list[Array], Metrics]) -> tuple[list[Array], Metrics]:
            arrays, metrics = step(i, carry[0])
            return arrays, jax.tree.map(lambda all, one: all.at[i].set(one), carry[1], metrics)

        capacity = len(jax.tree.leaves(batches)[0])
        shapes = jax.eval_shape(step, 0, arrays)[1]
        blank = jax.tree.map(lambda x: jnp.zeros(capacity, x.dtype), shapes)
        return jax.lax.fori_loop(0, count, body, (arrays, blank))

    def _evaluation(
        self, arrays: list[Array], batch: PyTree, index: UInt[Array, ""], held: list[Array]
    ) -> tuple[Array, Metrics]:
        return self._evaluate(held, self.unflatten(arrays), batch, index)


def _gains_from_a_loop(state: TrainState, mesh: Mesh) -> bool:
    with jax.set_mesh(mesh):
        loop = step_loop(mesh.size)
    ranks = [len(leaf.shape) - leaf.layer_axes for leaf in weights_in(state.model)]
    may_convolve = max(ranks, default=0) > 2
    elements = sum(math.prod(x.shape) for x in arrays_in(state))
    return elements <= loop.elements and (loop.convolutions or not may_convolve)


def batch_signature(batch: PyTree) -> Hashable:
    leaves, structure = jax.tree.flatten(batch)
    return structure, tuple((x.shape, x.dtype) for x in leaves)
