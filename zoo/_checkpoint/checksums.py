"""Checksums that do not depend on how an array is split. Orbax loads a flipped bit silently.

They are part of the stored format: changing a constant here makes every checkpoint look corrupt.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, UInt32


def _mix(x: UInt32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """MurmurHash3's finaliser. It is one-to-one, so a change to one word changes the sum."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return x ^ (x >> 16)


def _positions(shape: tuple[int, ...]) -> UInt32[Array, "*shape"]:
    position = jnp.zeros(shape, jnp.uint32)
    for dim, size in enumerate(shape):
        position = position * np.uint32(size) + jax.lax.broadcasted_iota(jnp.uint32, shape, dim)
    return position * np.uint32(0x9E3779B1)


def random_signs(shape: tuple[int, ...]) -> Float[Array, "*shape"]:
    """1 or -1 for each position: the same on any device, mesh and version of JAX."""
    return jnp.where(_mix(_positions(shape)) >> 31, np.float32(1), np.float32(-1))


@jax.jit
def _sum(x: Array) -> UInt32[Array, ""]:
    if jnp.iscomplexobj(x):
        x = jnp.stack([x.real, x.imag], -1)
    if x.dtype != bool:
        x = jax.lax.bitcast_convert_type(x, jnp.dtype(f"uint{8 * min(x.dtype.itemsize, 4)}"))
    return _mix(x.astype(jnp.uint32) + _positions(x.shape)).sum(dtype=jnp.uint32)


def checksum(x: Array) -> int:
    return int(_sum(x))
