"""What some optax optimizers need beyond gradients and weights."""

from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PyTree

from zoo._base import UsageError, takes
from zoo._sharding import parts_of


class WithSlowWeights(NamedTuple):
    """The state of an optimizer with lookahead. The model holds the fast weights."""

    slow: PyTree
    inner: optax.OptState


class WithAverage(NamedTuple):
    """An optimizer's state, and the mean of the weights after each step, the older ones faded."""

    average: PyTree
    total: Float[Array, ""]  # of the steps' faded counts
    inner: optax.OptState


_AVERAGING = (WithAverage, WithSlowWeights, optax.contrib.ScheduleFreeState)


def with_average(optimizer: Any, decay: float) -> optax.GradientTransformationExtraArgs:
    """The initial weights have no share in it, or a short run would be mostly those."""

    def init(params: PyTree) -> WithAverage:
        return WithAverage(jax.tree.map(jnp.copy, params), jnp.zeros(()), optimizer.init(params))

    def update(grads: PyTree, state: WithAverage, params: PyTree, **extra: Any) -> Any:
        updates, inner = optimizer.update(grads, state.inner, params, **extra)
        total, new = decay * state.total + 1, optax.apply_updates(params, updates)
        average = jax.tree.map(lambda mean, x: mean + (x - mean) / total, state.average, new)
        return updates, WithAverage(average, total, inner)

    return optax.GradientTransformationExtraArgs(init, update)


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
    return bool(parts_of(opt_state, _AVERAGING))


def averaged_model(model: PyTree, opt_state: optax.OptState) -> PyTree:
    """With the weights that the optimizer means for evaluation, where it has such."""

    def absent(x: Any) -> bool:
        return x is None or isinstance(x, optax.MaskedNode)

    for state in parts_of(opt_state, _AVERAGING).values():
        if isinstance(state, WithAverage | WithSlowWeights):
            model = eqx.combine(state[0], model)
            continue

        def average(z: Any, y: Any, b1: Any = state.b1) -> Any:
            return y if absent(z) else ((y - (1 - b1) * z) / b1).astype(y.dtype)

        model = jax.tree.map(average, state.z, model, is_leaf=absent)
    return model
