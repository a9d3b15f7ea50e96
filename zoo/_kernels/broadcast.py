"""Using a vector at every position of a larger array."""

import jax.numpy as jnp
from jaxtyping import Array, Float


def expand_to_rank(vector: Float[Array, " dim"], x: Array, axis: int = -1) -> Array:
    """`vector` at the rank of `x`, with size 1 in every dimension but `axis`.

    Broadcast to its shape, the gradient would be reduced over devices before the other
    dimensions were summed, which moves as many times more bytes.
    """
    return jnp.expand_dims(vector, [dim for dim in range(x.ndim) if dim != axis % x.ndim])


def add_bias(x: Array, bias: Float[Array, " dim"] | None, axis: int = -1) -> Array:
    return x if bias is None else x + expand_to_rank(bias, x, axis)
