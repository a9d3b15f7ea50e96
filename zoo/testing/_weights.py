"""Weights that hide nothing."""

import math
from typing import Any, TypeVar

import jax.numpy as jnp
import numpy as np

from zoo._kernels import Quantized
from zoo._sharding import Leaf, parts_of, weights_in, with_arrays
from zoo.nn import RMSNorm

T = TypeVar("T")


def with_random_weights(model: T, seed: int = 0) -> T:
    """A copy of a model in which every floating-point array is a random NumPy array.

    Initial values hide faults: a bias of zeros may be added twice, and norms of ones swapped. Here
    matrices keep activations near 1, biases are small, and other vectors scale by 0.5 to 1.5.

    Args:
        model: real, or shapes from `eqx.filter_eval_shape`.
        seed: of the values.
    """
    random = np.random.default_rng(seed)
    norms = parts_of(model, RMSNorm)
    offsets = {f"{path}.weight".lstrip(".") for path, norm in norms.items() if norm.zero_centred}

    quantized = {f"{path}.scales": x.shape[-1] for path, x in parts_of(model, Quantized).items()}

    def draw(leaf: Leaf) -> Any:
        own, dtype = leaf.shape[leaf.layer_axes :], leaf.value.dtype
        if not jnp.issubdtype(dtype, jnp.floating):
            return leaf.value
        if leaf.path in quantized:  # each is its row's largest entry
            return (random.uniform(1.5, 4.5, leaf.shape) / quantized[leaf.path] ** 0.5).astype(
                dtype
            )
        if leaf.is_bias:
            return random.normal(0, 0.2, leaf.shape).astype(dtype)
        if leaf.path in offsets:  # 1 is added to them
            return random.uniform(-0.5, 0.5, leaf.shape).astype(dtype)
        if len(own) < 2:
            return random.uniform(0.5, 1.5, leaf.shape).astype(dtype)
        inputs = math.prod(own[1:]) if len(own) > 3 else own[-1]
        return random.normal(0, inputs**-0.5, leaf.shape).astype(dtype)

    return with_arrays(model, [draw(leaf) for leaf in weights_in(model)])
