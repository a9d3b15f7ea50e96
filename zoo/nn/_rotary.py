"""Positions, and rotary embeddings of them."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotates feature `i` with feature `i + size/2`, as Hugging Face checkpoints expect.

    A `factor` above 1 is Llama 3's scaling. Frequencies that turn fewer than `low_freq_factor`
    times in `original_length` tokens are divided by it, those that turn more than
    `high_freq_factor` times are kept, and the ones between are blended.
    """

    theta: float = 10_000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_length: int = 8192

    def __call__(
        self, x: Float[Array, "time heads size"], positions: Int[Array, " time"]
    ) -> Float[Array, "time heads size"]:
        half = x.shape[-1] // 2
        frequencies = self.theta ** -(np.arange(half) / half)
        turns = frequencies * self.original_length / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        frequencies = (frequencies * (kept + (1 - kept) / self.factor)).astype(np.float32)
        angles = positions[:, None, None] * frequencies[None, None, :]
        cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
        rotated = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)


def default_positions(
    length: int, mask: Bool[Array, " time"] | None, segment_ids: Int[Array, " time"] | None
) -> Int[Array, " time"]:
    """Counts from the first unmasked token, and anew in each segment."""
    index = jnp.arange(length)
    start = 0 if mask is None else jnp.argmax(mask)
    if segment_ids is not None:
        begins = segment_ids != jnp.roll(segment_ids, 1)
        start = jnp.maximum(start, jax.lax.cummax(jnp.where(begins, index, 0)))
    return jnp.maximum(index - start, 0)
