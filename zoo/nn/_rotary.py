"""Rotary embeddings of positions."""

import dataclasses
import math
from typing import Literal, get_args

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from zoo._base import UsageError, check_number

Scaling = Literal["llama3", "linear", "yarn", "proportional", "longrope"]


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
            way. "linear" divides them all. So does "proportional", whose `fraction` is of the
            pairs of a whole head: the fastest ones. "longrope" divides each by its own factor.
        amplitude: the rotated features are multiplied by it, as YaRN's are.
        fraction: the share of a head's features that is rotated. They come first.
        truncate: whether YaRN rounds the two ends of its blend to whole frequencies.
        short_factors: LongRoPE's, for a text of at most `original_length` tokens.
        long_factors: those for every token of a longer one.
    """

    theta: float = 10_000.0
    factor: float = 1.0
    low_freq_factor: float = 1.0
    high_freq_factor: float = 4.0
    original_length: int = 8192
    _: dataclasses.KW_ONLY
    scaling: Scaling = "llama3"
    amplitude: float = 1.0
    fraction: float = 1.0
    truncate: bool = True
    short_factors: tuple[float, ...] = ()
    long_factors: tuple[float, ...] = ()

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, name = getattr(self, field.name), f"The rotary embedding's {field.name}"
            if field.type in (int, float):
                check_number(name, value)
            elif field.name.endswith("_factors"):
                object.__setattr__(self, field.name, tuple(value))
                for factor in value:
                    check_number(name, factor)
                if bool(value) != (self.scaling == "longrope") or min(value, default=1) <= 0:
                    raise UsageError(f'{name} must be above 0, and go with scaling="longrope".')
        if min(self.theta, self.factor, self.original_length) <= 0:
            raise UsageError(f"theta, factor and original_length must be above 0 in {self}.")
        turns = min(self.low_freq_factor, self.high_freq_factor)
        if self.scaling == "yarn" and (self.theta == 1 or turns <= 0):
            raise UsageError(
                f"YaRN needs frequency factors above 0, and a theta other than 1: {self}."
            )
        if self.scaling not in get_args(Scaling) or not 0 < self.fraction <= 1:
            raise UsageError(
                f"scaling must be one of {', '.join(get_args(Scaling))}, and fraction above 0 and "
                f"at most 1, but they are {self.scaling!r} and {self.fraction}."
            )

    @property
    def changes_after(self) -> int | None:
        """The length of text past which even its first tokens are rotated otherwise."""
        return None if self.short_factors == self.long_factors else self.original_length

    def __call__(
        self,
        x: Float[Array, "time heads size"],
        positions: Int[Array, " time"],
        is_long: Bool[Array, " time"] | None = None,
    ) -> Float[Array, "time heads size"]:
        """`x` with each token rotated by its entry in `positions`.

        `is_long` tells LongRoPE whether a token's text is; by default, the last position does.
        """
        share = 1 if self.scaling == "proportional" else self.fraction
        half, odd = divmod(int(x.shape[-1] * share), 2)
        if odd:
            raise UsageError(
                f"Rotary embeddings turn pairs, but {self.fraction:g} of the head size "
                f"{x.shape[-1]} is odd."
            )
        frequencies = jnp.asarray(self._frequencies(half, self.short_factors))[None]
        if self.changes_after is not None:
            if is_long is None:
                is_long = positions.max(keepdims=True) >= self.changes_after
            for_long = self._frequencies(half, self.long_factors)[None]
            frequencies = jnp.where(is_long[:, None], for_long, frequencies)
        angles = (positions[:, None] * frequencies)[:, None]
        cos, sin = self.amplitude * jnp.cos(angles), self.amplitude * jnp.sin(angles)
        first, second, rest = x[..., :half], x[..., half : 2 * half], x[..., 2 * half :]
        rotated = [first * cos - second * sin, second * cos + first * sin, rest]
        return jnp.concatenate(rotated, axis=-1).astype(x.dtype)

    def _frequencies(self, count: int, factors: tuple[float, ...]) -> Float[np.ndarray, " count"]:
        frequencies = self.theta ** -(np.arange(count) / count)
        if self.scaling == "longrope":
            if len(factors) != count:
                raise UsageError(f"LongRoPE has {len(factors)} factors for {count} frequencies.")
            return (frequencies / factors).astype(np.float32)
        if self.scaling == "proportional":
            frequencies[int(self.fraction * count) :] = 0
        if self.scaling == "llama3":
            turns = frequencies * self.original_length / (2 * np.pi)
            kept = np.interp(turns, [self.low_freq_factor, self.high_freq_factor], [0, 1])
        elif self.scaling == "yarn":
            last_kept = self._index_with(self.high_freq_factor, count)
            first_low = self._index_with(self.low_freq_factor, count)
            if self.truncate:
                last_kept, first_low = math.floor(last_kept), math.ceil(first_low)
            last_kept, first_low = max(last_kept, 0), min(first_low, 2 * count - 1)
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
