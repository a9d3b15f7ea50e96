"""The mathematics of a step: pure functions, traced under the mesh."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, Float, PRNGKeyArray, PyTree, UInt

from zoo._base import Loss, UsageError, needs
from zoo._kernels import before_update, tuned_kernels
from zoo._sharding import (
    arrays_in,
    constrain_batch,
    constrain_tree,
    lengths_of,
    listed_lengths,
    walk,
)
from zoo._train.loss_scaling import scaled_gradient
from zoo._train.microbatches import microbatch_count, stacked_microbatches
from zoo._train.precision import cast_weights
from zoo._train.state import TrainState
from zoo.nn import store_statistics

Metrics = dict[str, Array]
# Spelled so that they are none of the names that a loss gives its metrics.
GRADIENT_NORM, CONFUSION = "gradient norm", "confusion matrix"
_BOTH_WAYS = (
    "A model's state goes both ways: give it to trainer.init(..., model_state=state), take "
    "state= in the loss, and return zoo.Loss(value, state=new_state)."
)


class Measured(NamedTuple):
    """Means over `weight` items, with the loss among the metrics."""

    weight: Float[Array, ""]
    metrics: Metrics
    grads: PyTree


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformationExtraArgs
    mesh: Mesh
    accumulation_steps: int
    compute_dtype: Any
    trainable: PyTree
    gradient_norm: bool = False
    observe: Callable[[PyTree], PyTree] = lambda model: model  # explain marks the layers with this

    def partition(self, model: PyTree) -> tuple[PyTree, PyTree]:
        """The trained weights, and the rest. Stored statistics are never trained."""
        try:
            chosen = jax.tree.leaves(eqx.filter(model, self.trainable), is_leaf=_is_none)
        except ValueError as error:
            raise UsageError(
                "trainable must be a function of a leaf, or a tree of booleans with the structure "
                f"of this very model (build it after annotate or lora.apply): {error}"
            ) from error
        ids = iter(chosen)
        kept = jax.tree.map(lambda x: _keep(x, next(ids)), model, is_leaf=_is_none)
        flags = [
            keep and eqx.is_inexact_array(leaf.value) and not leaf.is_state
            for keep, leaf in zip(jax.tree.leaves(kept), walk(model), strict=True)
        ]
        if not any(flags):
            raise UsageError(
                "Nothing to train: trainable selects no floating-point array of this model."
            )
        return eqx.partition(model, jax.tree.unflatten(jax.tree.structure(model), flags))

    def optimizer_state(self, model: PyTree) -> optax.OptState:
        # Strongly typed arrays, as a step returns them; otherwise the second step compiles again.
        return jax.tree.map(_as_array, self.optimizer.init(self.partition(model)[0]))

    def init_optimizer(self, model: PyTree) -> optax.OptState:
        both = {"model": model, "opt_state": self.optimizer_state(model)}
        return constrain_tree(both, self.mesh)["opt_state"]

    @tuned_kernels()
    def train(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        state = constrain_tree(state, self.mesh)
        params, frozen = self.partition(state.model)
        key = jax.random.fold_in(state.key, state.step)

        def measure(
            params: PyTree, batch: PyTree, key: PRNGKeyArray, model_state: PyTree
        ) -> tuple[Measured, PyTree]:
            def objective(params: PyTree) -> tuple[Array, tuple[Measured, PyTree]]:
                found = self._measure(
                    eqx.combine(params, frozen), batch, key, model_state, state.step
                )
                return found[0].metrics["loss"], found

            if self._computes_in_float16(state.model):
                grads, (measured, model_state) = scaled_gradient(objective, params)
            else:
                grads, (measured, model_state) = jax.grad(objective, has_aux=True)(params)
            # For a complex weight, JAX gives the conjugate of the direction of steepest ascent.
            grads = jax.tree.map(jnp.conj, grads)
            return measured._replace(grads=constrain_tree(grads, self.mesh)), model_state

        def over_batch(params: PyTree) -> tuple[Measured, PyTree]:
            return self._accumulate(measure, params, batch, key, state.model_state)

        (_, metrics, grads), model_state = over_batch(params)
        metrics = {name: x for name, x in metrics.items() if name != CONFUSION}
        if self.gradient_norm:
            wide = jax.tree.map(lambda g: g.astype(jnp.promote_types(g.dtype, "f4")), grads)
            metrics[GRADIENT_NORM] = optax.tree.norm(wide)
        params, grads = before_update((params, grads))
        with jax.named_scope("zoo_update"):  # explain tells the phases apart by this
            updates, opt_state = self.optimizer.update(
                grads,
                state.opt_state,
                params,
                # For the optimizers that ask: reduce_on_plateau, Polyak steps, line searches.
                value=metrics["loss"],
                grad=grads,
                value_fn=lambda params: over_batch(params)[0].metrics["loss"],
            )
            model = eqx.combine(optax.apply_updates(params, updates), frozen)
            if isinstance(model_state, eqx.nn.State):
                model = store_statistics(model, model_state)
            opt_state = jax.tree.map(_like, opt_state, state.opt_state)
            new = TrainState(model, opt_state, state.step + 1, state.key, model_state)
            return constrain_tree(new, self.mesh), metrics

    @tuned_kernels()
    def evaluate(
        self, state: TrainState, batch: PyTree, index: UInt[Array, ""]
    ) -> tuple[Array, Metrics]:
        """`index` counts the batches of one evaluation, so that each draws noise of its own."""

        def measure(
            _: None, batch: PyTree, key: PRNGKeyArray, model_state: PyTree
        ) -> tuple[Measured, PyTree]:
            model = state.evaluation_model()
            return self._measure(model, batch, key, model_state, state.step)[0], model_state

        # Negated, the unsigned index counts down from 2**32, clear of the steps' keys.
        key = jax.lax.select(index == 0, state.key, jax.random.fold_in(state.key, -index))
        measured, _ = self._accumulate(measure, None, batch, key, state.model_state)
        return measured.weight, measured.metrics

    def _computes_in_float16(self, model: PyTree) -> bool:
        if self.compute_dtype is not None:
            return jnp.dtype(self.compute_dtype) == jnp.float16
        return any(x.dtype == jnp.float16 for x in arrays_in(model))

    def _measure(
        self, model: PyTree, batch: PyTree, key: PRNGKeyArray, model_state: PyTree, step: Array
    ) -> tuple[Measured, PyTree]:
        if self.compute_dtype is not None:
            model = cast_weights(model, self.compute_dtype)
        model = self.observe(model)
        result = call_loss(self.loss_fn, model, constrain_batch(batch), key, model_state, step)
        loss = _checked(result, model_state)
        weight = max(lengths_of(batch), default=1) if loss.weight is None else loss.weight
        metrics = {"loss": loss.value, **(loss.metrics or {})}
        if loss.confusion is not None:  # as a mean, like the others
            metrics[CONFUSION] = jnp.asarray(loss.confusion) / weight
        weight, means = jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(float)), (weight, metrics)
        )
        new_state = jax.tree.map(
            lambda new, old: _unless_undefined(_like(new, old), old, weight),
            loss.state,
            model_state,
        )
        return Measured(jnp.asarray(weight), means, None), new_state

    def _accumulate(
        self,
        measure: Callable[..., tuple[Measured, PyTree]],
        params: PyTree,
        batch: PyTree,
        key: PRNGKeyArray,
        model_state: PyTree,
    ) -> tuple[Measured, PyTree]:
        rows, shared = eqx.partition(batch, lambda x: x.ndim > 0)
        if (count := microbatch_count(rows, self.accumulation_steps)) == 1:
            measured, model_state = measure(params, batch, key, model_state)
            return _zero_if_empty(measured), model_state

        def add(carry: tuple[PyTree, PyTree], part: tuple[PyTree, PRNGKeyArray]) -> Any:
            measured, model_state = measure(params, eqx.combine(part[0], shared), part[1], carry[1])
            weight, metrics, grads = _zero_if_empty(measured)
            total = jax.tree.map(
                lambda t, g: t + weight.astype(t.dtype) * g.astype(t.dtype), carry[0], grads
            )
            return (constrain_tree(total, self.mesh), model_state), (weight, metrics)

        wide = jax.tree.map(lambda p: jnp.zeros_like(p, jnp.promote_types(p.dtype, "f4")), params)
        carry, parts = (wide, model_state), []
        for stacked in stacked_microbatches(rows, jax.random.split(key, count)):
            carry, part = jax.lax.scan(add, carry, stacked)
            parts.append(part)
        weights, metrics = jax.tree.map(lambda *xs: jnp.concatenate(xs), *parts)
        divisor = jnp.where(weights.sum() == 0, 1, weights.sum())
        metrics = jax.tree.map(
            lambda m: jnp.dot(m.T, weights, precision="highest").T / divisor, metrics
        )
        grads = jax.tree.map(lambda t, p: (t / divisor).astype(p.dtype), carry[0], params)
        return Measured(weights.sum(), metrics, grads), carry[1]


def call_loss(
    loss_fn: Callable[..., Any],
    model: PyTree,
    batch: PyTree,
    key: PRNGKeyArray,
    model_state: PyTree,
    step: Array,
) -> Any:
    if model_state is None and needs(loss_fn, "state"):
        raise UsageError(_BOTH_WAYS)
    extra = {} if model_state is None else {"state": _fresh(model_state)}
    if needs(loss_fn, "step"):
        extra["step"] = step
    try:
        return loss_fn(model, batch, key=key, **extra)
    except Exception as error:
        if len(lengths_of(batch)) > 1:
            error.add_note(f"The batch's fields differ in length: {listed_lengths(batch)}.")
        raise


def _zero_if_empty(measured: Measured) -> Measured:
    """A mean over no items is often 0/0, which must not reach the weights."""
    return jax.tree.map(lambda x: jnp.where(measured.weight == 0, jnp.zeros_like(x), x), measured)


def _unless_undefined(new: Any, old: Any, weight: Any) -> Any:
    """The model's new state, except where that is a mean over no items."""
    if not eqx.is_inexact_array(old):
        return new
    return jnp.where((weight == 0) & jnp.isnan(new), old, new)


def _checked(result: Any, model_state: PyTree) -> Loss:
    loss = result if isinstance(result, Loss) else Loss(result)
    if "loss" in (loss.metrics or {}):
        raise UsageError('The metric name "loss" is taken by Loss.value. Choose another.')
    scalars = {"The loss": loss.value, "Loss.weight": 1 if loss.weight is None else loss.weight}
    for name, x in (
        scalars | {f"Metric {k!r}": v for k, v in (loss.metrics or {}).items()}
    ).items():
        if not eqx.is_array_like(x):
            raise UsageError(
                f"{name} must be a scalar, but is a {type(x).__name__}. To return more than the "
                "loss, use zoo.Loss(value, metrics={...}, state=state)."
            )
        if jnp.ndim(x):
            raise UsageError(
                f"{name} must be a scalar, but has shape {jnp.shape(x)}. Take its mean."
            )
    if (loss.state is None) != (model_state is None):
        raise UsageError(_BOTH_WAYS)
    return loss


def _is_none(x: Any) -> bool:
    return x is None


def _keep(leaf: Any, chosen: Any) -> bool | None:
    return None if leaf is None else chosen is not None


def _fresh(model_state: PyTree) -> PyTree:
    """An eqx.nn.State can be updated only once; its copy can be updated again."""
    return jax.tree.map(lambda x: x, model_state)


def _as_array(x: Any) -> Any:
    return jnp.asarray(x, jnp.asarray(x).dtype) if eqx.is_array_like(x) else x


def _like(new: Any, old: Any) -> Any:
    return jnp.asarray(new, old.dtype) if eqx.is_array(old) else new
