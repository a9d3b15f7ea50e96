"""Layers that continue a sequence from a cache, whoever wrote them.

Such a layer has `init_cache(capacity)`, and `layer(x, cache=cache)` gives its output and the new
cache. What a cache holds is its layer's affair alone.
"""

from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from zoo._base import UsageError, declares, takes
from zoo.nn._parts import call_part, is_tokenwise

_NOTHING = ()  # the cache of a tokenwise part, since None means that there is no caching


def has_cache(part: Any) -> bool:
    return hasattr(part, "init_cache") and callable(part) and takes(part, "cache")


def new_cache(part: Any, capacity: int, memory: Array | None = None) -> PyTree:
    if not has_cache(part):
        check_tokenwise(part)
        return _NOTHING
    options = {"memory": memory} if memory is not None and takes(part.init_cache, "memory") else {}
    return jax.tree.map(jnp.asarray, part.init_cache(capacity, **options))


def call_cached(part: Any, x: Array, cache: PyTree, **options: Any) -> tuple[Array, PyTree]:
    """As `call_part`, with the cache from `new_cache`."""
    if not has_cache(part):
        return call_part(part, x, **options), cache
    result = call_part(part, x, cache=cache, **options)
    if not isinstance(result, tuple) or len(result) != 2:
        raise UsageError(
            f"Given a cache, {type(part).__name__} must return its output and the new cache."
        )
    return result


def check_tokenwise(part: Any) -> None:
    if not is_tokenwise(part):
        raise UsageError(_may_mix_tokens(part))


def _may_mix_tokens(part: Any) -> str:
    return (
        f"{type(part).__name__} may look at earlier tokens, but keeps no cache of them. If it "
        "takes each token alone, give its class `tokenwise = True`."
    )


def has_our_cache(part: Any) -> bool:
    """Whether it is a layer of zoo's, with no method overridden. Those skip padding."""
    methods = ("__call__", "with_loss", "scan", "init_cache")
    return all(declares(part, "_cached_parts", instead_of=method) for method in methods)


def has_own_cache(part: Any) -> bool:
    """Whether its `init_cache` is the user's."""
    return has_cache(part) and not declares(part, "_cached_parts", instead_of="init_cache")


def layers_in(part: Any) -> Iterator[Any]:
    """The part, and those inside it that it would hand a cache."""
    yield part
    if has_cache(part) and not has_own_cache(part):
        for inner in part._cached_parts:
            yield from layers_in(inner)


def why_uncached(part: Any) -> str | None:
    """Why continuing from its cache would not give what the whole sequence gives."""
    for layer in layers_in(part):
        if has_own_cache(layer):
            continue
        if not getattr(layer, "causal", True):
            return f"{type(layer).__name__} is not causal."
        for inner in layer._per_token_parts if has_cache(layer) else [layer]:
            if not is_tokenwise(inner):
                return _may_mix_tokens(inner)
    return None
