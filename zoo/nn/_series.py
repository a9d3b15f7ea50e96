"""Unlike layers, one after another."""

from collections.abc import Sequence
from typing import Any

import equinox as eqx
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from zoo._base import UsageError
from zoo.nn._caching import call_cached, new_cache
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

    _per_token_parts = ()

    def __init__(self, parts: Sequence[Any]):
        if not parts:
            raise UsageError("A Series needs at least one part.")
        self.parts = tuple(parts)

    def init_cache(self, capacity: int, *, memory: Array | None = None) -> tuple[PyTree, ...]:
        """A cache for each part. `capacity` and `memory` are as in `Block.init_cache`."""
        return tuple(new_cache(part, capacity, memory) for part in self.parts)

    def __call__(
        self, x: Array, *, cache: PyTree = None, key: PRNGKeyArray | None = None, **kwargs: Any
    ) -> Any:
        """The last part's output for `x`; with a `cache`, that and the new cache.

        The parts share out `key`, and all get `kwargs`.
        """
        keys = split_key(key, len(self.parts))
        if cache is None:
            for part, own_key in zip(self.parts, keys, strict=True):
                x = call_part(part, x, key=own_key, **kwargs)
            return x
        kept = []
        for part, own_cache, own_key in zip(self.parts, cache, keys, strict=True):
            x, own_cache = call_cached(part, x, own_cache, key=own_key, **kwargs)
            kept.append(own_cache)
        return x, tuple(kept)

    @property
    def _cached_parts(self) -> tuple[Any, ...]:
        return self.parts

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
    return part.depth * _layer_count(part[0]) if isinstance(part, Stack) else 1
