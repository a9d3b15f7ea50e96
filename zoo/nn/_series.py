"""Unlike layers, one after another."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from zoo._base import UsageError
from zoo.nn._caching import call_cached, new_cache
from zoo.nn._keys import split_key
from zoo.nn._layer_inputs import layer_count, rows_for
from zoo.nn._parts import call_part, call_with_loss, is_tokenwise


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

        The parts share out `key`, and the rows of any `layer_inputs`. All get the other `kwargs`.
        """
        if cache is not None:
            x, kept = self._run(call_cached, x, key, kwargs, cache)
            return x, tuple(kept)
        return self._run(lambda *pair, **given: (call_part(*pair, **given), None), x, key, kwargs)[
            0
        ]

    def with_loss(
        self, x: Float[Array, "time dim"], *, key: PRNGKeyArray | None = None, **kwargs: Any
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        """The output, and the mean auxiliary loss of all the layers inside.

        `x`, `key` and `kwargs` are as in a call.
        """
        x, losses = self._run(call_with_loss, x, key, kwargs)
        total = sum(loss * layer_count(part) for loss, part in zip(losses, self.parts, strict=True))
        return x, jnp.asarray(total) / layer_count(self)

    def _run(
        self,
        call: Callable[..., tuple[Array, Any]],
        x: Array,
        key: PRNGKeyArray | None,
        options: dict[str, Any],
        caches: Sequence[PyTree] | None = None,
    ) -> tuple[Array, list[Any]]:
        """The last output, and what else `call` gives for each part."""
        if caches is not None and len(caches) != len(self.parts):
            raise UsageError("This cache is not from this Series' init_cache.")
        keys, others = split_key(key, len(self.parts)), []
        rows = rows_for(self.parts, options.pop("layer_inputs", None))
        for i, part in enumerate(self.parts):
            cache = None if caches is None else caches[i]
            lent = part._lend(x, cache, options) if hasattr(part, "_lend") else {}
            arguments = (part, x) if caches is None else (part, x, cache)
            x, other = call(*arguments, key=keys[i], layer_inputs=rows[i], **options)
            others.append(other)
            if lent:
                options["lent"] = {**options.get("lent", {}), **lent}
        return x, others

    @property
    def tokenwise(self) -> bool:
        return all(map(is_tokenwise, self.parts))

    @property
    def _cached_parts(self) -> tuple[Any, ...]:
        return self.parts

    @property
    def _layer_count(self) -> int:
        return sum(map(layer_count, self.parts))
