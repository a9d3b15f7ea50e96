"""Trees in which each Stack is taken apart into its layers, in three forms."""

import functools
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from zoo._base import with_fields
from zoo._sharding import is_shaped
from zoo.nn import Stack

Unstack = Callable[[PyTree], PyTree]


@jax.tree_util.register_pytree_with_keys_class
class _Numbered(list[Any]):
    """The layers of a Stack, or the slices of one of its arrays."""

    def tree_flatten_with_keys(self) -> tuple[list[Any], None]:
        return [(jax.tree_util.SequenceKey(i), x) for i, x in enumerate(self)], None

    @classmethod
    def tree_unflatten(cls, _: None, parts: Any) -> "_Numbered":
        return cls(parts)


@jax.tree_util.register_pytree_with_keys_class
class _Unnumbered:
    """In the place of a Stack. Each layer has the path that all of them have there."""

    def __init__(self, empty: Stack, each: Any):
        self.empty, self.each = empty, list(each)

    def tree_flatten_with_keys(self) -> tuple[list[Any], Stack]:
        return [(jax.tree_util.GetAttrKey("layers"), layer) for layer in self.each], self.empty

    @classmethod
    def tree_unflatten(cls, empty: Stack, layers: Any) -> "_Unnumbered":
        return cls(empty, layers)


def _each_stack(change: Callable[[Stack], Any], tree: PyTree) -> PyTree:
    def is_stack(node: Any) -> bool:
        return isinstance(node, Stack) and not isinstance(node.layers, _Numbered)

    return jax.tree.map(lambda x: change(x) if is_stack(x) else x, tree, is_leaf=is_stack)


def with_numbered_layers(tree: PyTree) -> PyTree:
    """Paths gain the layer's number, as in `blocks.layers[3].weight`."""

    def unstack(stack: Stack) -> Stack:
        layers = (with_numbered_layers(stack[i]) for i in range(len(stack)))
        return with_fields(stack, layers=_Numbered(layers))

    return _each_stack(unstack, tree)


def with_the_same_paths(tree: PyTree) -> PyTree:
    """A mask that goes by a weight's path then selects what it does in the model."""

    def unstack(stack: Stack) -> Any:
        if not jax.tree.leaves(eqx.filter(stack, eqx.is_array)):
            return stack
        layers = (with_the_same_paths(stack[i]) for i in range(len(stack)))
        return _Unnumbered(with_fields(stack, layers=None), layers)

    return _each_stack(unstack, tree)


def with_sliced_arrays(tree: PyTree) -> PyTree:
    """A mask that is a tree like the model then still fits, as a prefix."""

    def slices(x: Any, stacks: int) -> Any:
        return _Numbered(slices(x[i], stacks - 1) for i in range(len(x))) if stacks else x

    def unstack(node: Any, stacks: int = 0) -> Any:
        if not isinstance(node, Stack):
            return slices(node, stacks) if is_shaped(node) else node
        inner = functools.partial(unstack, stacks=stacks + 1)
        layers = jax.tree.map(inner, node.layers, is_leaf=lambda x: isinstance(x, Stack))
        return with_fields(node, layers=layers)

    return _each_stack(unstack, tree)


def form_of(tree: PyTree) -> Unstack:
    """What made this tree, if `as_for_a_list` did."""
    kinds = set(map(type, jax.tree.leaves(tree, is_leaf=_is_unstacked)))
    if _Unnumbered in kinds:
        return with_the_same_paths
    return with_sliced_arrays if _Numbered in kinds else lambda tree: tree


def _is_unstacked(node: Any) -> bool:
    return isinstance(node, _Numbered | _Unnumbered)


def restacked(tree: PyTree, stack: Callable[..., Any] = jnp.stack) -> PyTree:
    """Undoes any of the three. Stacked, optimizer state is split as the weights are."""

    def restack(node: Any) -> Any:
        if not _is_unstacked(node):
            return node
        each = node if isinstance(node, _Numbered) else node.each
        parts = [restacked(part, stack) for part in each]
        if len({jax.tree.structure(part) for part in parts}) > 1:  # masked by their number
            return node
        stacked = jax.tree.map(lambda *arrays: stack(arrays), *parts)
        return stacked if isinstance(node, _Numbered) else with_fields(node.empty, layers=stacked)

    return jax.tree.map(restack, tree, is_leaf=_is_unstacked)
