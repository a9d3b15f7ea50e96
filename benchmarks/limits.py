"""What the machine can do at best."""

import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp


def _rate(function: Callable[..., Any], arguments: Any, work: float, unit: str) -> Iterator[Any]:
    function, best = jax.jit(function), 0.0
    yield
    while True:
        start = time.perf_counter()
        function(*arguments).block_until_ready()
        best = max(best, work / (time.perf_counter() - start) / 1e9)
        yield {"check": 0, "note": f"at best {best:.0f} {unit}"}


def matrix_matrix() -> Iterator[Any]:
    return _rate(jnp.matmul, (jnp.ones((3072, 3072)),) * 2, 2 * 3072**3, "GFLOP/s")


def matrix_vector() -> Iterator[Any]:
    return _rate(jnp.matmul, (jnp.ones((2**17, 1024)), jnp.ones(1024)), 2**29, "GB/s")
