"""Rotary embeddings of positions."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotates feature `i` with feature `i + size/2`, as Hugging Face checkpoints expect.

    Args:
        theta: the base of the frequencies.
        factor: above 1, Llama 3's scaling, which divides the low frequencies by it.
        low_freq_factor: a frequency is low if it turns fewer times than this in `original_length`.
        high_freq_factor: one that turns more times is kept. Those between are blended.
        original_length: the context length before scaling.
    """

    theta: float = 10_000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_length: int = 8192

    def __call__(
        self, x: Float[Array, "time heads size"], positions: Int[Array, " time"]
    ) -> Float[Array, "time heads size"]:
        """`x` with each token rotated by its entry in `positions`."""
        half = x.shape[-1] // 2
        frequencies = self.theta ** -(np.arange(half) / half)
        turns = frequencies * self.original_length / (2 * np.pi)
        kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        frequencies = (frequencies * (kept + (1 - kept) / self.factor)).astype(np.float32)
        angles = positions[:, None, None] * frequencies[None, None, :]
        cos, sin, first, second = jnp.cos(angles), jnp.sin(angles), x[..., :half], x[..., half:]
        rotated = [first * cos - second * sin, second * cos + first * sin]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
