"""The pipeline schedule.

All stages run at once, as a vmap over an axis that is split on the mesh. After each tick the
activations roll along that axis, which compiles to a permute between neighbours.
"""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jaxtyping import Array, PyTree

from zoo._kernels import widened
from zoo._parallel.batching import BATCH_AXIS, is_mapped
from zoo._parallel.whole_batch import over_batch
from zoo._sharding import (
    STAGE_AXIS,
    ambient_sizes,
    batch_axes,
    batch_size,
    constrain_batch,
    constrain_spec,
    count_of,
)

_PER_STAGE = 4  # microbatches; more would shrink the bubble, but also the products

# (x, a run of layers, their per-example data, per-example data for all) -> (x, stacked outputs)
Run = Callable[[PyTree, PyTree, PyTree, PyTree], tuple[PyTree, PyTree]]


def stage_count(depth: int) -> int:
    """1 where there is no pipeline to run: it needs the batch, and stages of equal depth."""
    stages = ambient_sizes().get("pipeline", 1)
    return stages if depth % stages == 0 and is_mapped() and not is_mapped(STAGE_AXIS) else 1


def microbatch_count(examples: int, ways: int, stages: int) -> int:
    """As many as divide each device's examples, up to four per stage."""
    rows = examples if examples % ways else examples // ways
    return max(n for n in range(1, _PER_STAGE * stages + 1) if rows % n == 0)


def _constrain_leading(tree: PyTree, *axes: Any) -> PyTree:
    def constrain(x: Array) -> Array:
        free = [PartitionSpec.UNCONSTRAINED] * (x.ndim - len(axes))
        return constrain_spec(x, PartitionSpec(*axes, *free))

    return jax.tree.map(constrain, tree)


def pipelined(run: Run, x: PyTree, layers: PyTree, per_layer: PyTree, shared: PyTree) -> Any:
    """`run(x, layers, per_layer, shared)` for one example, with the layers cut into stages."""
    return over_batch(functools.partial(_in_replicas, run, layers), x, per_layer, shared)


def _in_replicas(run: Run, layers: PyTree, *batch: PyTree) -> Any:
    """Each replica along `data` runs a pipeline of its own, and adds up its ticks' gradients.

    They are then reduced once. Left to the compiler, they would be in every tick.
    """
    replicas = ambient_sizes().get("data", 1)
    if replicas == 1 or batch_size(batch[0]) % replicas or _closes_over_arrays(run, layers, batch):
        return _schedule(run, layers, *batch)

    def replica(wide: PyTree, batch: PyTree) -> Any:
        return _schedule(run, jax.tree.map(lambda a, b: a.astype(b.dtype), wide, layers), *batch)

    by_rows = PartitionSpec("data")
    in_replicas = jax.shard_map(
        replica,
        in_specs=(PartitionSpec(), by_rows),
        out_specs=by_rows,
        axis_names={"data"},
        check_vma=False,  # it would refuse a user's layer whose scan starts from zeros
    )
    # Reducing in bfloat16 here would abort the CPU compiler.
    wide = jax.tree.map(lambda a: widened(a) if eqx.is_inexact_array(a) else a, layers)
    return constrain_batch(jax.jit(in_replicas)(wide, batch))


def _closes_over_arrays(run: Run, layers: PyTree, batch: PyTree) -> bool:
    """A traced array belongs to the whole mesh, and JAX may refuse it within one replica."""
    traced = jax.make_jaxpr(functools.partial(_schedule, run))(layers, *batch)
    return any(isinstance(constant, jax.core.Tracer) for constant in traced.consts)


def _schedule(run: Run, layers: PyTree, x: PyTree, per_layer: PyTree, shared: PyTree) -> Any:
    sizes, size = ambient_sizes(), batch_size(x)
    stages, rows = sizes["pipeline"], batch_axes(sizes)
    count = microbatch_count(size, count_of(rows, sizes), stages)
    stage_ids, rows_axis = jnp.arange(stages), rows or None

    def cut(a: Array) -> Array:
        # Every count-th example, so that a microbatch is spread over the devices as the batch is.
        return a.reshape(size // count, count, *a.shape[1:]).swapaxes(0, 1)

    def join(a: Array) -> Array:
        return a.swapaxes(0, 1).reshape(size, *a.shape[2:])

    def staged(a: Array, dim: int) -> Array:
        return a.reshape(*a.shape[:dim], stages, a.shape[dim] // stages, *a.shape[dim + 1 :])

    def only(stage: int, a: Array, otherwise: Any) -> Array:
        return jnp.where(jnp.expand_dims(stage_ids == stage, range(1, a.ndim)), a, otherwise)

    x, per_layer, shared = _constrain_leading(
        jax.tree.map(cut, constrain_batch((x, per_layer, shared))), None, rows_axis
    )
    layers = _constrain_leading(jax.tree.map(lambda a: staged(a, 0), layers), "pipeline")
    per_layer = jax.tree.map(lambda a: jnp.moveaxis(staged(a, 2), 2, 0), per_layer)

    def run_stage(x: PyTree, layers: PyTree, per_layer: PyTree, which: Array) -> Any:
        mine = jax.tree.map(lambda a: a[which], (per_layer, shared))
        return jax.vmap(run, (0, None, 0, 0), axis_name=BATCH_AXIS)(x, layers, *mine)

    def everywhere(which: Any) -> PyTree:
        return jax.tree.map(lambda a: jnp.broadcast_to(a[which], (stages, *a.shape[1:])), x)

    def tick(held: PyTree, time: Array) -> tuple[PyTree, Any]:
        # A stage with no microbatch works on a stale one, whose result is dropped.
        which = jnp.clip(time - stage_ids, 0, count - 1)
        entering = everywhere(jnp.minimum(time, count - 1))
        held = jax.tree.map(lambda new, old: only(0, new, jnp.roll(old, 1, 0)), entering, held)
        held = _constrain_leading(held, "pipeline", rows_axis)
        done = jax.vmap(run_stage, axis_name=STAGE_AXIS)(held, layers, per_layer, which)
        done = _constrain_leading(done, "pipeline", rows_axis)
        return done[0], done

    start = _constrain_leading(everywhere(0), "pipeline", rows_axis)
    xs, outs = jax.lax.scan(tick, start, jnp.arange(count + stages - 1))[1]

    def from_last_stage(a: Array) -> Array:  # (tick, stage, row, ...)
        return join(only(stages - 1, a[stages - 1 :].swapaxes(0, 1), 0).sum(0, dtype=a.dtype))

    def by_layer(a: Array) -> Array:  # (tick, stage, row, layer, ...)
        own = jax.vmap(lambda a, s: jax.lax.dynamic_slice_in_dim(a, s, count), (1, 0), 2)(
            a, stage_ids
        )
        return join(own.reshape(*own.shape[:2], -1, *own.shape[4:]))

    return constrain_batch((jax.tree.map(from_last_stage, xs), jax.tree.map(by_layer, outs)))
