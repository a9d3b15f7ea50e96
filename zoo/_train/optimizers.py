"""What some optax optimizers need beyond gradients and weights."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import PyTree

from zoo._base import UsageError, first_few, takes, warn
from zoo._sharding import parts_of, weights_in


class WithSlowWeights(NamedTuple):
    """The state of an optimizer with lookahead. The model holds the fast weights."""

    slow: PyTree
    inner: optax.OptState


def for_trainer(optimizer: Any) -> optax.GradientTransformationExtraArgs:
    """An optimizer that takes plain weights, and any of the keywords that a step offers."""

    def init(params: PyTree) -> optax.OptState:
        state = optimizer.init(params)
        found = parts_of(state, (optax.LookaheadState, WithSlowWeights)).values()
        if any(isinstance(part, optax.LookaheadState) for part in found):
            return WithSlowWeights(jax.tree.map(jnp.copy, params), state)
        return state

    def update(grads: PyTree, state: Any, params: PyTree = None, **offered: Any) -> Any:
        extra = {name: x for name, x in offered.items() if takes(optimizer.update, name)}
        if not isinstance(state, WithSlowWeights):
            return optimizer.update(grads, state, params, **extra)
        both: Any = optax.LookaheadParams(fast=params, slow=state.slow)
        updates, inner = optimizer.update(grads, state.inner, both, **extra)
        if not isinstance(updates, optax.LookaheadParams):
            raise UsageError("optax.lookahead must be outermost. Put the rest inside it.")
        return updates.fast, WithSlowWeights(optax.apply_updates(state.slow, updates.slow), inner)

    return optax.GradientTransformationExtraArgs(init, update)


def keeps_an_average(opt_state: optax.OptState) -> bool:
    return bool(parts_of(opt_state, (WithSlowWeights, optax.contrib.ScheduleFreeState)))


def averaged_model(model: PyTree, opt_state: optax.OptState) -> PyTree:
    """With the weights that the optimizer means for evaluation, where it has such."""

    def absent(x: Any) -> bool:
        return x is None or isinstance(x, optax.MaskedNode)

    for state in parts_of(opt_state, (WithSlowWeights, optax.contrib.ScheduleFreeState)).values():
        if isinstance(state, WithSlowWeights):
            model = eqx.combine(state.slow, model)
            continue

        def average(z: Any, y: Any, b1: Any = state.b1) -> Any:
            return y if absent(z) else ((y - (1 - b1) * z) / b1).astype(y.dtype)

        model = jax.tree.map(average, state.z, model, is_leaf=absent)
    return model


def warn_of_poor_updates(params: PyTree, opt_state: optax.OptState) -> None:
    weights = weights_in(params)
    if narrow := [leaf for leaf in weights if leaf.value.dtype.itemsize < 4]:
        warn(
            f"The trained weights {first_few((leaf.path for leaf in narrow), 2)} are in "
            f"{narrow[0].value.dtype}, where small updates are rounded away. Keep them in float32, "
            "and pass compute_dtype to the Trainer.",
            stacklevel=3,
        )
    muons = parts_of(opt_state, optax.contrib.MuonState).values()
    taken = {leaf.path for muon in muons for leaf in weights_in(muon.mu)}
    matrices = [leaf.path for leaf in weights if leaf.stacks and len(leaf.shape) - leaf.stacks == 2]
    if muons and matrices and taken.isdisjoint(matrices):
        warn(
            f"Muon takes only arrays of two dimensions, so it leaves {first_few(matrices, 2)} of "
            "a Stack to Adam. Use zoo.per_layer(optimizer).",
            stacklevel=3,
        )
