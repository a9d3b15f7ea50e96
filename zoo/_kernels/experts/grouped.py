"""Grouped products: runs of rows, each multiplied by its own group's matrix.

The product and its two gradients are one sum, `y[r, o] * w[group of r, o, i] * x[r, i]`, with one
of the three left out. So one primitive computes any of them from the other two, and is its own
derivative, to any order. That leaves its forms free to loop for as long as the data says.
"""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching
from jaxtyping import Array, Bool, Float, Int

from zoo._kernels.cpu.products import times_transposed
from zoo._kernels.marks import costing
from zoo._kernels.primitives import new_primitive, varying_axes
from zoo._kernels.selector import current_form, platform, when_compiled

Part = Literal["y", "w", "x"]
_PARTS: tuple[Part, ...] = ("y", "w", "x")


@dataclasses.dataclass(frozen=True)
class Plan:
    """How to run the products. `rows` is how many are expected to be in any group."""

    ragged: bool  # by jax.lax.ragged_dot, or else a tile at a time
    tile: int
    rows: int
    for_cpu: bool = False
    counts_ahead: bool = False  # a GPU waits for its host in each turn of a loop of unknown length


def is_ragged() -> bool:
    """Only the TPU compiler has a kernel for `ragged_dot`. Others give each row to every group."""
    return current_form() == "accelerator" and platform() != "gpu"


def plan_for(rows: int, groups: int, largest: int) -> Plan:
    """For about `rows` rows in all, of which a group has at most `largest`."""
    # A group's last tile is partly empty. At five eighths of a mean group, groups that are near
    # the mean all take two tiles, which adds a quarter to their work.
    tile = min(max(5 * rows // (8 * groups), 16), 512, largest)
    return Plan(is_ragged(), tile, rows, current_form() == "cpu", current_form() == "accelerator")


def grouped_product(
    x: Float[Array, "rows in"],
    weights: Float[Array, "groups out in"],
    sizes: Int[Array, " groups"],
    plan: Plan,
) -> Float[Array, "rows out"]:
    """The first `sizes[0]` rows times `weights[0].T`, and so on. Any further rows give zeros."""
    return _bind(_Product("y", plan), weights, x, sizes)


@dataclasses.dataclass(frozen=True)
class _Product:
    """Computes `wanted` from the other two parts, which come in the order y, w, x."""

    wanted: Part
    plan: Plan

    @property
    def given(self) -> list[Part]:
        return [part for part in _PARTS if part != self.wanted]

    def shape(self, first: Any, second: Any, sizes: Any) -> tuple[int, ...]:
        if self.wanted == "y":
            return second.shape[0], first.shape[1]
        if self.wanted == "x":
            return first.shape[0], second.shape[2]
        return sizes.shape[0], first.shape[1], second.shape[1]

    def __call__(self, first: Array, second: Array, sizes: Array) -> Array:
        if self.plan.ragged:
            return self._ragged(first, second, sizes)
        return when_compiled(first, second, sizes, for_tpu=self._ragged, otherwise=self._in_tiles)

    def _flops(self, rows: int, first: Array, second: Array, sizes: Array) -> float:
        shapes = first.shape, second.shape, self.shape(first, second, sizes)
        _, outputs, inputs = next(shape for shape in shapes if len(shape) == 3)
        return 2.0 * rows * outputs * inputs

    def _ragged(self, first: Array, second: Array, sizes: Array) -> Array:
        def in_groups(a: Array) -> Array:  # the kernel may leave anything in the other rows
            return jnp.where(jnp.arange(len(a))[:, None] < sizes.sum(), a, 0)

        wide = jnp.promote_types(first.dtype, jnp.float32)
        if self.wanted == "y":
            left, right, summed, group_dims = second, first, ([1], [2]), [0]
        elif self.wanted == "x":
            left, right, summed, group_dims = first, second, ([1], [1]), [0]
        else:
            left, right, summed, group_dims = in_groups(first), in_groups(second), ([0], [0]), []
        dims = jax.lax.RaggedDotDimensionNumbers((summed, ([], [])), [0], group_dims)
        with costing(self._flops(self.plan.rows, first, second, sizes)):
            out = jax.lax.ragged_dot_general(left, right, sizes, dims, preferred_element_type=wide)
        return (out if self.wanted == "w" else in_groups(out)).astype(first.dtype)

    def _in_tiles(self, first: Array, second: Array, sizes: Array) -> Array:
        """Only the groups that have rows are read."""
        tile, wide = self.plan.tile, jnp.promote_types(first.dtype, jnp.float32)
        rows = len(second if self.wanted == "y" else first)
        ends, tiles = jnp.cumsum(sizes), -(-sizes // tile)
        tile_ends = jnp.cumsum(tiles)

        def locate(index: Array) -> tuple[Array, Array, Bool[Array, "tile 1"]]:
            """A tile's group, its first row, and which of its rows are its own."""
            group = (tile_ends <= index).sum()
            own = ends[group] - sizes[group] + (index - tile_ends[group] + tiles[group]) * tile
            start = jnp.minimum(own, rows - tile)
            row = start + jnp.arange(tile)[:, None]
            return group, start, (row >= own) & (row < ends[group])

        def step(index: Array, out: Array) -> Array:
            group, start, mine = locate(index)

            def cut(a: Array) -> Array:
                return jax.lax.dynamic_slice_in_dim(a, start, tile)

            if self.wanted == "w":
                y, x = (jnp.where(mine, cut(a), 0) for a in (first, second))
                total = out[group] + jnp.dot(y.T, x, preferred_element_type=wide)
                return jax.lax.dynamic_update_index_in_dim(out, total, group, 0)
            if self.wanted == "y":
                rows_in, matrix = cut(second), first[group]
            else:
                rows_in, matrix = cut(first), second[group].T
            if not self.plan.for_cpu:
                result = jnp.dot(rows_in, matrix.T, preferred_element_type=wide)
            elif self.wanted == "y":
                result = times_transposed(rows_in, matrix, wide)
            else:  # the matrix is copied out anyway, and a CPU is faster with it transposed
                result = times_transposed(rows_in, jax.lax.optimization_barrier(matrix), wide)
            result = jnp.where(mine, result, cut(out))
            return jax.lax.dynamic_update_slice_in_dim(out, result, start, 0)

        zeros = jnp.zeros_like(first, wide, self.shape(first, second, sizes))
        at_most = self.plan.rows + min(len(sizes), self.plan.rows) * (tile - 1)
        counted = at_most // tile if self.plan.counts_ahead else 0  # a spare tile adds nothing
        with costing(self._flops(at_most, first, second, sizes)):
            out = jax.lax.fori_loop(0, counted or tile_ends[-1], step, zeros)
        if counted and rows > self.plan.rows:  # more rows may have come than were expected
            with costing(1):
                out = jax.lax.fori_loop(counted, tile_ends[-1], step, out)
        return out.astype(first.dtype)


def _bind(product: _Product, *operands: Array) -> Array:
    varying = frozenset().union(*map(varying_axes, operands))

    def varying_alike(x: Array) -> Array:
        lacking = tuple(varying - varying_axes(x))
        return jax.lax.pcast(x, lacking, to="varying") if lacking else x

    return _primitive().bind(*map(varying_alike, operands), function=product)


def _shape(first: Any, second: Any, sizes: Any, *, function: _Product) -> Any:
    shape = function.shape(first, second, sizes)
    unsplit = first.sharding.update(spec=jax.P(*[None] * len(shape)))
    return first.update(shape=shape, sharding=unsplit, weak_type=False)


def _transpose(cotangent: Any, first: Any, second: Any, sizes: Array, *, function: Any) -> Any:
    parts = dict(zip(function.given, (first, second), strict=True))
    parts[function.wanted] = ad.instantiate_zeros(cotangent)
    at = 0 if ad.is_undefined_primal(first) else 1
    product = _Product(function.given[at], function.plan)
    gradient = _bind(product, *(parts[part] for part in product.given), sizes)
    return [gradient if i == at else None for i in range(3)]


def _batch(operands: Any, dims: Any, *, function: _Product) -> tuple[Array, int]:
    """One after another, since each has groups of its own sizes."""
    mapped = {i: jnp.moveaxis(operands[i], dim, 0) for i, dim in enumerate(dims) if dim is not None}

    def one(own: dict[int, Array]) -> Array:
        return _bind(function, *(own.get(i, shared) for i, shared in enumerate(operands)))

    return jax.lax.map(one, mapped), 0


@functools.cache
def _primitive() -> core.Primitive:
    primitive = new_primitive("zoo_grouped")
    primitive.def_abstract_eval(_shape)
    ad.defjvp(
        primitive,
        lambda tangent, _, second, sizes, function: _bind(function, tangent, second, sizes),
        lambda tangent, first, _, sizes, function: _bind(function, first, tangent, sizes),
        None,
    )
    ad.primitive_transposes[primitive] = _transpose
    batching.primitive_batchers[primitive] = _batch
    return primitive
