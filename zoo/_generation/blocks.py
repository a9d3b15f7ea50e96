"""Walking through a decoder's blocks, however stacks and series hold them."""

from collections.abc import Callable
from typing import Any

import jax
from jaxtyping import Array, PyTree

from zoo._inspection import inherits
from zoo._kernels.loops import unstack_for_decoding
from zoo.nn import Block, CrossAttention, Series, Stack
from zoo.nn._parts import is_tokenwise
from zoo.nn._self_attention import AbstractSelfAttention

# (block, x, its own slice of each tree, **options) -> (x, what it leaves)
Apply = Callable[..., tuple[Array, PyTree]]


def can_keep_caches(part: Any) -> bool:
    """Whether tokens meet only in causal attention, so that its cache is all that they leave."""
    if inherits(part, Stack, "__call__", "with_loss", "scan"):
        return can_keep_caches(part.layers)
    if inherits(part, Series, "__call__", "with_loss"):
        return all(map(can_keep_caches, part.parts))
    if not inherits(part, Block, "__call__", "with_loss"):
        return False
    own, cross = part.attention, part.cross_attention
    if not inherits(own, AbstractSelfAttention, "__call__") or not own.causal:
        return False
    if cross is not None and not inherits(cross, CrossAttention, "__call__", "cache_for"):
        return False
    inner = [*own._layers, *([] if cross is None else cross._layers)]
    return all(map(is_tokenwise, [*part._per_token_parts, *inner]))


def through(
    part: Any, apply: Apply, x: Array, *trees: PyTree, **options: Any
) -> tuple[Array, PyTree]:
    """Runs `apply` on each block. The `trees` are None, or laid out as what this gives back."""
    if isinstance(part, Stack):

        def in_layer(
            layer: Any, x: Array, key: None, each: Any, **options: Any
        ) -> tuple[Array, PyTree]:
            return through(layer, apply, x, *each, **options)

        return part.scan(in_layer, x, each=trees, **options)
    if isinstance(part, Series):
        left = []
        for i, inner in enumerate(part.parts):
            x, out = through(inner, apply, x, *(tree and tree[i] for tree in trees), **options)
            left.append(out)
        return x, left
    return apply(part, x, *trees, **options)


def unrolled(part: Any, tokens: int) -> Any:
    """With a series in place of each stack that is worth it for so many tokens."""
    if isinstance(part, Series):
        return Series([unrolled(inner, tokens) for inner in part.parts])
    layers = unstack_for_decoding(part.layers, tokens) if isinstance(part, Stack) else None
    return part if layers is None else Series(layers)


def laid_out_for(new: Any, old: Any, batch: PyTree) -> PyTree:
    """A batch of what `through(old)` gave, for `new`, which is `old` unrolled."""
    if isinstance(old, Series):
        return list(map(laid_out_for, new.parts, old.parts, batch))
    if isinstance(new, Series):
        return [jax.tree.map(lambda a, i=i: a[:, i], batch) for i in range(len(new.parts))]
    return batch
