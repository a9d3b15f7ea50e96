"""Optimizers that see a Stack as a list of its layers."""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from zoo._train.optimizers import for_trainer
from zoo.nn import Stack


class _Layers(list[Any]):
    """A Stack's layers, one by one."""


jax.tree_util.register_pytree_with_keys(
    _Layers,
    lambda layers: ([(jax.tree_util.SequenceKey(i), x) for i, x in enumerate(layers)], None),
    lambda _, layers: _Layers(layers),
)


def _unstack(tree: PyTree) -> PyTree:
    def unstack(node: Any) -> Any:
        if not isinstance(node, Stack) or isinstance(node.layers, _Layers):
            return node
        layers = _Layers(_unstack(node[i]) for i in range(len(node)))
        return eqx.tree_at(lambda stack: stack.layers, node, layers)

    return jax.tree.map(unstack, tree, is_leaf=lambda node: isinstance(node, Stack))


def _restack(tree: PyTree) -> PyTree:
    """Stacked, optimizer state is split as the weights are, over `pipeline` too."""

    def restack(node: Any) -> Any:
        if not isinstance(node, _Layers):
            return node
        layers = [_restack(layer) for layer in node]
        if len({jax.tree.structure(layer) for layer in layers}) > 1:  # masked by their index
            return node
        return jax.tree.map(lambda *arrays: jnp.stack(arrays), *layers)

    return jax.tree.map(restack, tree, is_leaf=lambda node: isinstance(node, _Layers))


def per_layer(optimizer: optax.GradientTransformation) -> optax.GradientTransformationExtraArgs:
    """Makes an optimizer update each `Stack` as it would the same layers in a list.

    A Stack's matrices have three dimensions and its vectors two. That misleads whatever goes by a
    weight's rank or norm: Muon, LAMB, LARS, Adafactor, and masks for weight decay. Elementwise
    optimizers, such as Adam, do not need this. With it, the update's compile time grows with depth.

    Args:
        optimizer: any optax optimizer. Give its masks as functions, not as trees.

    Example:
        `zoo.per_layer(optax.contrib.muon(0.02))`
    """
    inner = for_trainer(optimizer)

    def init(params: PyTree) -> optax.OptState:
        return _restack(inner.init(_unstack(params)))

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        if (value_fn := extra.get("value_fn")) is not None:
            extra["value_fn"] = lambda params, **more: value_fn(_restack(params), **more)
        if "grad" in extra:
            extra["grad"] = _unstack(extra["grad"])
        return _restack(inner.update(*_unstack((grads, state, params)), **extra))

    return optax.GradientTransformationExtraArgs(init, update)
