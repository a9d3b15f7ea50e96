"""The values at which a function is checked, and how far two results lie apart."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from zoo._sharding import Leaf, arrays_in, is_key, to_host
from zoo.testing._rewriting import is_inexact


def on_host(tree: PyTree) -> list[Any]:
    """Its arrays, from any devices. Keys stay keys."""

    def fetch(x: Any) -> Any:
        if is_key(x):
            return jax.random.wrap_key_data(to_host(x), impl=jax.random.key_impl(x))
        return np.asarray(to_host(x), jax.dtypes.canonicalize_dtype(x.dtype))

    return list(map(fetch, arrays_in(tree)))


def numbers(x: Any) -> np.ndarray:
    """In a type that NumPy computes in."""
    x = np.asarray(to_host(x) if is_key(x) or not _is_local(x) else x)
    is_usual = x.dtype in (np.float32, np.float64, np.complex64, np.complex128)
    return x if is_usual else x.astype(np.float64)


def _is_local(x: Any) -> bool:
    return getattr(x, "is_fully_addressable", True)


def versions(x: jax.Array) -> list[np.ndarray]:
    """The whole array; and again for each device that holds something else than it should share."""
    found = [whole := numbers(x)]
    if is_key(x):
        return found
    for shard in x.addressable_shards:
        if shard.replica_id and not np.array_equal(
            part := numbers(shard.data), whole[shard.index], True
        ):
            found.append(whole.copy())
            found[-1][shard.index] = part
    return found


def size_of(x: np.ndarray) -> float:
    """Of its largest number. Masked logits have huge ones, which stand for an infinity."""
    sizes = np.abs(x)
    return float(sizes.max(initial=0, where=sizes < 1e29))


def distance(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference. Equal infinities have none, and NaN an infinite one."""
    with np.errstate(invalid="ignore", over="ignore"):
        largest = float(np.abs(a - b).max(initial=0, where=a != b))
    return math.inf if math.isnan(largest) else largest


def epsilon(dtype: Any) -> float:
    return float(jnp.finfo(dtype).eps) if is_inexact(dtype) else 0.0


def is_half(x: Any) -> bool:
    return epsilon(x.dtype) > epsilon(np.float32)


def without_half(arrays: Sequence[Any]) -> list[Any]:
    return [x.astype(np.float32) if is_half(x) else x for x in arrays]


def nudged(arrays: Sequence[Any], size: float, seed: int) -> list[Any]:
    """With each number moved up or down by that share, in the types that are fine enough for it.

    Whole numbers stay, since they may be masks or labels.
    """
    random = np.random.default_rng(seed)

    def nudge(x: Any) -> Any:
        if not 0 < epsilon(x.dtype) <= size:
            return x
        wide = numbers(x)
        signs = 2 * random.integers(0, 2, x.shape, np.int8) - 1
        with np.errstate(over="ignore", invalid="ignore"):
            moved = wide + size * wide * signs
        return np.where(np.isfinite(moved) & (wide != np.round(wide)), moved, wide).astype(x.dtype)

    return list(map(nudge, arrays))


def hides_faults(leaf: Leaf) -> bool:
    """Gates and biases start as zeros, norms as ones, and LayerScale near zero. No table does."""
    if leaf.is_state or not is_inexact(leaf.value.dtype):
        return False
    x = numbers(leaf.value).ravel()
    return bool(np.all(x == x[:1])) or size_of(x) < 1e-3


def perturbed(leaves: Sequence[Leaf], chosen: Sequence[bool], size: float) -> list[Any]:
    """The chosen ones are moved away from zero, so that what is positive stays so."""
    random = np.random.default_rng(0)

    def perturb(leaf: Leaf) -> np.ndarray:
        x, own = numbers(leaf.value), leaf.shape[leaf.layer_axes :]
        inputs = math.prod(own) / min(own) if len(own) > 1 else 1
        steps = size / max(inputs, 1) ** 0.5 * random.random(x.shape, np.float32)
        return np.asarray(x + np.where(x.real < 0, -steps, steps)).astype(leaf.value.dtype)

    return [
        perturb(x) if is_chosen else x.value for x, is_chosen in zip(leaves, chosen, strict=True)
    ]
