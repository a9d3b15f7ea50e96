"""Taking a stack's layers one by one, where a scan would copy each for every token."""

from typing import Any

import jax
from jaxtyping import PyTree

from zoo._kernels import unstack_for_decoding
from zoo.nn import Series, Stack, has_our_cache


def unrolled(part: Any, tokens: int) -> Any:
    """With a series in place of each stack that is worth it for so many tokens."""
    if not has_our_cache(part):
        return part
    if isinstance(part, Series):
        return Series([unrolled(inner, tokens) for inner in part.parts])
    layers = unstack_for_decoding(part.layers, tokens) if isinstance(part, Stack) else None
    return part if layers is None else Series(layers)


def unrolled_cache(new: Any, old: Any, cache: PyTree) -> PyTree:
    """The cache of `old`, for `new`, which is `old` unrolled."""
    if isinstance(old, Series) and has_our_cache(old):
        return tuple(map(unrolled_cache, new.parts, old.parts, cache))
    if isinstance(old, Stack) and isinstance(new, Series):
        return tuple(jax.tree.map(lambda a, i=i: a[i], cache) for i in range(len(old)))
    return cache
