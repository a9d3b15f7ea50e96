"""What takes cuDNN's place in a report on GPUs that are not there.

cuDNN compiles only on a real one. This holds the same arrays and is counted as the same work,
but computes nothing of use, so it must never be in a program that can run.
"""

import contextlib

import jax
import jax.numpy as jnp
from jaxtyping import Array

_standing_in = jax.make_user_context(default_value=False)


def standing_in_for_cudnn() -> contextlib.AbstractContextManager[None]:
    return _standing_in(True)


def is_standing_in() -> bool:
    return bool(_standing_in.value)


def _kernel(reads: tuple[Array | None, ...], writes: list[Array]) -> list[Array]:
    """A loop that the compiler can neither remove nor look through."""

    def turn(_: Array, writes: list[Array]) -> list[Array]:
        given, writes = jax.lax.optimization_barrier((jax.tree.leaves(reads), writes))
        total = sum(x.ravel()[0].astype(jnp.float32) for x in given)
        return [(x + total).astype(x.dtype) for x in writes]

    return jax.lax.fori_loop(0, jax.lax.optimization_barrier(jnp.int32(1)), turn, writes)


def _forward(q: Array, k: Array, v: Array, mask: Array | None) -> tuple[Array, tuple]:
    bias = None if mask is None else mask.astype(q.dtype)
    log_total = jnp.zeros_like(q[..., 0], jnp.float32)
    out, log_total = _kernel((q, k, v, bias), [jnp.zeros_like(q), log_total])
    return out, (q, k, v, bias, out, log_total)


def _backward(saved: tuple, d_out: Array) -> tuple[Array | None, ...]:
    q, k, v = saved[:3]
    sums = [jnp.zeros_like(q, jnp.float32), jnp.zeros_like(k), jnp.zeros_like(v)]
    d_q, d_k, d_v = _kernel((*saved, d_out), sums)
    return d_q.astype(q.dtype), d_k, d_v, None


@jax.custom_vjp
def stand_in(q: Array, k: Array, v: Array, mask: Array | None) -> Array:
    return _forward(q, k, v, mask)[0]


stand_in.defvjp(_forward, _backward)
