"""A matrix held as 8-bit integers, with a scale for each row.

With 4 bits, the integers are themselves compressed: each is one of 16 evenly spaced values of its
group, a few neighbours in a row. So there is one kind of product, and a scale costs a byte.
"""

import dataclasses
import math
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Int8, UInt8

from zoo._kernels.broadcast import widened
from zoo._kernels.quantized.products import LARGEST, project_quantized
from zoo._sharding import Split, param


def _of_integers(weight: "Quantized") -> Split:
    if weight.steps is None:
        return weight.split
    return Split(*weight.split.axes, None, unit=_of_groups(weight).unit)


def _of_groups(weight: "Quantized") -> Split:
    """A device has whole groups, and whole units of the weight too."""
    if weight.split.axes[-1] is None:
        return weight.split
    unit = weight.split.unit
    return Split(*weight.split.axes, unit=unit // math.gcd(unit, weight.group))


def _of_scales(weight: "Quantized") -> Split:
    return Split(*weight.split.axes[:-1], unit=weight.split.unit)


class Quantized(eqx.Module):
    """Stands for `integers * scales / 127`, wherever a layer had the array.

    Any other use of it than a product or a look-up computes that array.
    """

    integers: Int8[Array, "*rows in"] | UInt8[Array, "*rows groups half"] = param(_of_integers)
    scales: Float[Array, "*rows"] = param(_of_scales)
    lows: Int8[Array, "*rows groups"] | None = param(_of_groups)
    steps: UInt8[Array, "*rows groups"] | None = param(_of_groups)
    _: dataclasses.KW_ONLY
    split: Split = eqx.field(static=True)  # with an axis or None for each of its own dimensions
    group: int = eqx.field(static=True)  # with 8 bits, 0
    bits: int = eqx.field(static=True)  # that were asked for

    __array_priority__ = 1000  # so that NumPy leaves `x @ weight` to this class

    @property
    def shape(self) -> tuple[int, ...]:
        if self.steps is None:
            return self.integers.shape
        return (*self.steps.shape[:-1], self.steps.shape[-1] * self.group)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> Any:
        return self.scales.dtype

    def __len__(self) -> int:
        return self.shape[0]

    def halves(self) -> list[Int8[Array, "*rows groups half"]]:
        """With 4 bits: the integers of each group's first half, and those of its second."""
        lows, steps = (jnp.asarray(x, jnp.uint8)[..., None] for x in (self.lows, self.steps))
        levels = self.integers & 15, self.integers >> 4
        return [(lows + steps * x).astype(jnp.int8) for x in levels]  # which wraps round

    def unpacked(self) -> Int8[Array, "*rows in"]:
        if self.steps is None:
            return jnp.asarray(self.integers)
        return jnp.concatenate(self.halves(), -1).reshape(self.shape)

    def dense(self) -> Float[Array, "*rows in"]:
        factors = widened(self.scales)[..., None] * (1 / LARGEST)
        return (self.unpacked() * factors).astype(self.dtype)

    def rows(self, index: Any) -> "Quantized":
        """Along its first dimension."""
        return jax.tree.map(lambda x: jnp.asarray(x)[index], self)

    def __getitem__(self, index: Any) -> Array:
        return self.dense()[index] if isinstance(index, tuple) else self.rows(index).dense()

    def __matmul__(self, x: Array) -> Array:
        if self.ndim != 2 or jnp.ndim(x) != 1 or jnp.iscomplexobj(x):
            return self.dense() @ x
        dtype = jnp.result_type(self.dtype, x)
        return project_quantized(jnp.asarray(x, dtype), self, dtype)

    def __jax_array__(self) -> Array:
        return self.dense()

    @property
    def T(self) -> Array:
        return self.dense().T

    def astype(self, dtype: Any) -> Array:
        return self.dense().astype(dtype)

    def reshape(self, *shape: Any) -> Array:
        return self.dense().reshape(*shape)

    def __rmatmul__(self, x: Any) -> Array:
        return x @ self.dense()

    def __mul__(self, x: Any) -> Array:
        return self.dense() * x

    def __add__(self, x: Any) -> Array:
        return self.dense() + x

    __rmul__, __radd__ = __mul__, __add__


def is_quantized(x: Any) -> bool:
    return isinstance(x, Quantized)


def as_dense(weight: Any) -> Array:
    return weight.dense() if is_quantized(weight) else weight
