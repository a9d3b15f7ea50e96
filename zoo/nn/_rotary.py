"""Rotary embeddings of positions."""

import dataclasses
import math
from typing import Literal

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from zoo._base import UsageError, check_number


@dataclasses.dataclass(frozen=True)
class Rotary:
    """Rotates feature `i` with feature `i + size/2`, as Hugging Face checkpoints expect.

    Args:
        theta: the base of the frequencies.
        factor: above 1, it stretches the context by dividing frequencies.
        low_freq_factor: a frequency is low, and is divided, if it turns fewer times than this in
            `original_length`. YaRN calls it `beta_slow`.
        high_freq_factor: one that turns more times is kept. YaRN calls it `beta_fast`.
        original_length: the context length before scaling.
        scaling: "llama3" and "yarn" blend the frequencies between low and high, each in its own
            way. "linear" divides them all.
        amplitude: the rotated features are multiplied by it, as YaRN's are.
        fraction: the share of a head's features that is rotated. They come first.
    """

    theta: float = 10_000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_length: int = 8192
    _: dataclasses.KW_ONLY
    scaling: Literal["llama3", "linear", "yarn"] = "llama3"
    amplitude: float = 1.0
    fraction: float = 1.0

    def __post_init__(self) -> None:
        for name, value in vars(self).items():
            if name != "scaling":
                check_number(f"The rotary embedding's {name}", value)
        if min(self.theta, self.factor, self.original_length) <= 0:
            raise UsageError(f"theta, factor and original_length must be above 0 in {self}.")
        turns = min(self.low_freq_factor, self.high_freq_factor)
        if self.scaling == "yarn" and (self.theta == 1 or turns <= 0):
            raise UsageError(
                f"YaRN needs frequency factors above 0, and a theta other than 1: {self}."
            )
        if self.scaling not in ("llama3", "linear", "yarn") or not 0 < self.fraction <= 1:
            raise UsageError(
                'scaling must be "llama3", "linear" or "yarn", and fraction above 0 and at most 1, '
                f"but they are {self.scaling!r} and {self.fraction}."
            )

    def __call__(
        self, x: Float[Array, "time heads size"], positions: Int[Array, " time"]
    ) -> Float[Array, "time heads size"]:
        """`x` with each token rotated by its entry in `positions`."""
        half, odd = divmod(int(x.shape[-1] * self.fraction), 2)
        if odd:
            raise UsageError(
                f"Rotary embeddings turn pairs, but {self.fraction:g} of the head size "
                f"{x.shape[-1]} is odd."
            )
        angles = positions[:, None, None] * self._frequencies(half)[None, None, :]
        cos, sin = self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        rotated = [first * cos - second * sin, second * cos + first * sin, rest]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)

    def _frequencies(self, count: int) -> Float[np.ndarray, " count"]:
        frequencies = self.theta ** -(np.arange(count) / count)
        if self.scaling == "llama3":
            turns = frequencies * self.original_length / (2 * np.pi)
            kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        elif self.scaling == "yarn":
            last_kept = max(math.floor(self._index_with(self.high_freq_factor, count)), 0)
            first_low = min(math.ceil(self._index_with(self.low_freq_factor, count)), 2 * count - 1)
            kept = 1 - np.clip((np.arange(count) - last_kept) / (first_low - last_kept or 1), 0, 1)
        else:
            kept = np.zeros(count)
        return (frequencies * (kept + (1 - kept) / self.factor)).astype(np.float32)

    def _index_with(self, turns: float, count: int) -> float:
        """Of the frequency that turns so often in the original length."""
        return count * math.log(self.original_length / (2 * math.pi * turns), self.theta)


def yarn_scale(factor: float, strength: float = 1.0) -> float:
    """How much YaRN enlarges queries and keys, for a context that is `factor` times as long."""
    return 1.0 if factor <= 1 else 1 + 0.1 * strength * math.log(factor)
