"""Unlike layers, one after another."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray

from zoo._errors import UsageError
from zoo.nn._keys import split_key
from zoo.nn._parts import call_part, call_with_loss
from zoo.nn._stack import Stack


class Series(eqx.Module):
    """Applies its parts in turn, and gives each the call's keyword arguments.

    As the layer of a `Stack`, it makes a repeating pattern, which is compiled once.

    Args:
        parts: any layers, such as blocks or stacks.

    Example:
        `zoo.nn.Stack(lambda key: zoo.nn.Series(local_and_global_blocks(key)), 13, key=key)`
    """

    parts: tuple[Any, ...]

    def __init__(self, parts: Sequence[Any]):
        if not parts:
            raise UsageError("A Series needs at least one part.")
        self.parts = tuple(parts)

    def __call__(self, x: Array, *, key: PRNGKeyArray | None = None, **kwargs: Any) -> Array:
        """The last part's output for `x`. The parts share out `key`, and all get `kwargs`."""
        for part, own_key in zip(self.parts, split_key(key, len(self.parts)), strict=True):
            x = call_part(part, x, key=own_key, **kwargs)
        return x

    def with_loss(
        self, x: Float[Array, "time dim"], *, key: PRNGKeyArray | None = None, **kwargs: Any
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        """The output, and the mean auxiliary loss of all the layers inside.

        `x`, `key` and `kwargs` are as in a call.
        """
        total: Any = 0.0
        for part, own_key in zip(self.parts, split_key(key, len(self.parts)), strict=True):
            x, loss = call_with_loss(part, x, key=own_key, **kwargs)
            total += loss * _layer_count(part)
        return x, total / _layer_count(self)


def _layer_count(part: Any) -> int:
    if isinstance(part, Series):
        return sum(map(_layer_count, part.parts))
    return part.depth * _layer_count(part.layers) if isinstance(part, Stack) else 1
