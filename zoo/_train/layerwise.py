"""Optimizers that see a Stack as a list of its layers."""

import functools
import itertools
from typing import Any, TypeAlias

import jax
import numpy as np
import optax
from jaxtyping import PyTree

from zoo._base import MALFORMED
from zoo._sharding import Leaf, weights_in, with_arrays
from zoo._train.formulas import Formula, MixesLayersError, fingerprint, formulas
from zoo._train.optimizers import for_trainer
from zoo._train.unstacking import (
    Unstack,
    form_of,
    restacked,
    with_numbered_layers,
    with_sliced_arrays,
    with_the_same_paths,
)

Optimizer: TypeAlias = optax.GradientTransformationExtraArgs


def per_layer(optimizer: optax.GradientTransformation) -> Optimizer:
    """Shows an optimizer each `Stack` as a list of its layers, as in `blocks.layers[3].weight`.

    That is for a step of your own, and for masks that go by a layer's number. Otherwise the
    `Trainer` needs none. The update's compile time grows with depth.

    Args:
        optimizer: any optax optimizer. Give its masks as functions, not as trees.

    Example:
        `zoo.per_layer(optax.contrib.muon(0.02))`
    """
    inner = _unstacking(for_trainer(optimizer), with_numbered_layers)

    # In a chain, the Trainer may have taken the stacks apart already.
    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        form = form_of(grads)
        extra = _in_another_form(extra, restacked, form)
        return form(inner.update(*restacked((grads, state, params)), **extra))

    return Optimizer(lambda params: inner.init(restacked(params)), update)


def as_for_a_list(optimizer: Optimizer) -> Optimizer:
    """The optimizer, with stacks taken apart if that makes a difference.

    It does to whatever goes by a weight's rank or norm. To Adam it does not, and there it would
    cost memory and compile time.
    """

    @functools.cache
    def chosen(structure: Any, shapes: tuple[jax.ShapeDtypeStruct, ...]) -> Optimizer:
        unstack = _needed_form(optimizer, structure.unflatten(shapes))
        return optimizer if unstack is None else _unstacking(optimizer, unstack)

    def for_these(params: PyTree) -> Optimizer:
        leaves, structure = jax.tree.flatten(params)
        return chosen(structure, tuple(jax.ShapeDtypeStruct(x.shape, x.dtype) for x in leaves))

    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        return for_these(params).update(grads, state, params, **extra)

    return Optimizer(lambda params: for_these(params).init(params), update)


def _unstacking(optimizer: Optimizer, unstack: Unstack) -> Optimizer:
    def update(grads: PyTree, state: Any, params: PyTree = None, **extra: Any) -> Any:
        extra = _in_another_form(extra, unstack, restacked)
        return restacked(optimizer.update(*unstack((grads, state, params)), **extra))

    return Optimizer(lambda params: restacked(optimizer.init(unstack(params))), update)


def _in_another_form(extra: dict[str, Any], there: Unstack, back: Unstack) -> dict[str, Any]:
    changed = dict(extra)
    if (value_fn := extra.get("value_fn")) is not None:
        changed["value_fn"] = lambda params, **more: value_fn(back(params), **more)
    if "grad" in extra:
        changed["grad"] = there(extra["grad"])
    return changed


def _needed_form(optimizer: Optimizer, params: PyTree) -> Unstack | None:
    """None if the optimizer gives the same on stacks, or takes nothing else. Two layers tell."""
    leaves = weights_in(params)
    if not any(leaf.stacks for leaf in leaves):
        return None
    shapes = [((2,) * leaf.stacks + leaf.shape[leaf.stacks :], leaf.value.dtype) for leaf in leaves]
    short = with_arrays(params, [jax.ShapeDtypeStruct(*shape) for shape in shapes])
    # Each layer of each weight and gradient is an unknown of its own.
    unknowns = [
        with_arrays(params, [_unknown(kind, leaf) for leaf in leaves])
        for kind in ("weight", "gradient")
    ]
    for unstack in (with_the_same_paths, with_sliced_arrays):
        try:
            by_layer = _first_step(optimizer, jax.eval_shape(unstack, short), unstack(unknowns))
        except MALFORMED:  # its masks or constants have the model's structure
            continue
        try:
            stacked = jax.tree.leaves(_first_step(optimizer, short, unknowns))
        except (MixesLayersError, *MALFORMED):
            return unstack
        pairs = list(itertools.zip_longest(stacked, jax.tree.leaves(restacked(by_layer, np.stack))))
        return None if all(np.all(a == b) for a, b in pairs) else unstack
    return None


def _unknown(kind: str, leaf: Leaf) -> Formula:
    layers = [fingerprint(kind, leaf.path, i) for i in range(2**leaf.stacks)]
    return np.reshape(layers, (2,) * leaf.stacks)


def _first_step(optimizer: Optimizer, params: PyTree, unknowns: PyTree) -> PyTree:
    """The formulas of the updates and of the new state."""

    def step(params: PyTree, grads: PyTree, loss: jax.Array) -> Any:
        def value_fn(params: PyTree) -> jax.Array:
            return sum((x.real.sum() for x in jax.tree.leaves(params)), loss).astype(loss.dtype)

        state = optimizer.init(params)
        return optimizer.update(grads, state, params, value=loss, grad=grads, value_fn=value_fn)

    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), ())):
        program, shapes = jax.make_jaxpr(step, return_shape=True)(params, params, np.float32(0))
    inputs = [*jax.tree.leaves(unknowns), fingerprint("loss")]
    results = formulas(program, list(map(np.asarray, inputs)))
    return jax.tree.unflatten(jax.tree.structure(shapes), results)
