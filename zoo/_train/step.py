"""The mathematics of a step: pure functions, traced under the mesh."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import Array, PRNGKeyArray, PyTree, UInt

from zoo._base import Loss, UsageError, first_few, needs
from zoo._kernels import (
    before_update,
    in_precision,
    is_half,
    or_portable,
    tuned_kernels,
    with_rounded_products,
)
from zoo._parallel import in_parts
from zoo._sharding import (
    arrays_in,
    constrain_batch,
    constrain_tree,
    lengths_of,
    listed_lengths,
    matching,
    path_name,
    walk,
    weights_in,
)
from zoo._train.loss_scaling import scaled_gradient
from zoo._train.metrics import (
    CONFUSION,
    COUNTS,
    GRADIENT_NORM,
    LOADS,
    MATCHES,
    REFUSAL,
    UNCUT,
    WEIGHT,
    Metrics,
)
from zoo._train.microbatches import Measured, accumulated, microbatch_count
from zoo._train.state import TrainState
from zoo._train.tables import refuse_tables
from zoo.nn import balancing_biases, counting_loads, rebalanced, store_statistics

T = TypeVar("T")
_BOTH_WAYS = (
    "A model's state goes both ways: give it to trainer.init(..., model_state=state), take "
    "state= in the loss, and return zoo.Loss(value, state=new_state)."
)


@dataclasses.dataclass(frozen=True, eq=False)
class Step:
    loss_fn: Callable[..., Any]
    optimizer: optax.GradientTransformationExtraArgs
    mesh: Mesh
    accumulation_steps: int
    compute_dtype: Any
    trainable: PyTree
    gradient_norm: bool = False
    split_optimizer: bool = False
    parts: int = 1  # that `zoo.batched` takes a batch in, for a loss that needs all of it
    observe: Callable[[PyTree], PyTree] = lambda model: model  # explain marks the layers with this

    def partition(self, model: PyTree) -> tuple[PyTree, PyTree]:
        """The trained weights, and the rest. Stored statistics are never trained."""
        trainable = _as_filter(self.trainable, model)
        try:
            chosen = jax.tree.leaves(eqx.filter(model, trainable), is_leaf=_is_none)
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

    def with_wide_weights(self, model: PyTree) -> tuple[PyTree, str | None]:
        """The model with what is trained in float32; and the half precision that it was held in."""
        params, frozen = self.partition(model)
        if not any(is_half(x.dtype) for x in arrays_in(params)):
            return model, None
        sizes: collections.Counter[str] = collections.Counter()
        for x in filter(eqx.is_inexact_array, arrays_in(model)):
            sizes[x.dtype.name] += x.size
        usual = sizes.most_common(1)[0][0]
        wide = jax.tree.map(lambda x: x.astype(jnp.float32) if is_half(x.dtype) else x, params)
        return eqx.combine(wide, frozen), usual if is_half(usual) else None

    def optimizer_state(self, model: PyTree) -> optax.OptState:
        # Strongly typed arrays, as a step returns them; otherwise the second step compiles again.
        return jax.tree.map(_as_array, self.optimizer.init(self.partition(model)[0]))

    def init_optimizer(self, model: PyTree) -> optax.OptState:
        unused: Any = None
        both = TrainState(model, self.optimizer_state(model), unused, unused)
        return constrain_tree(self.laid_out(both), self.mesh).opt_state

    def laid_out(self, state: TrainState) -> TrainState:
        """With this step's choice for the optimizer's state, whatever made it."""
        if state.split_optimizer == self.split_optimizer:
            return state
        return dataclasses.replace(state, split_optimizer=self.split_optimizer)

    def precision(self, state: TrainState) -> Any:
        """That of the products' operands; None for the weights' own."""
        return state.held_in if self.compute_dtype is None else self.compute_dtype

    @tuned_kernels()
    def train(self, state: TrainState, batch: PyTree) -> tuple[TrainState, Metrics]:
        state = constrain_tree(state, self.mesh)
        params, frozen = self.partition(state.model)
        _check_wide(params)
        key = jax.random.fold_in(state.key, state.step)
        if self._needs_whole_batch(state, state.model, batch):
            return self._uncut().train(state, batch)

        def over_batch(params: PyTree) -> tuple[Measured, PyTree]:
            measure = functools.partial(self._with_gradient, state, params, frozen)
            count = self.accumulation_steps
            return accumulated(measure, params, batch, key, state.model_state, count, self.mesh)

        (weight, metrics, grads), model_state = over_batch(params)
        loads = metrics.pop(LOADS)
        metrics = {name: x for name, x in metrics.items() if name not in COUNTS} | {WEIGHT: weight}
        if self.gradient_norm:
            metrics[GRADIENT_NORM] = optax.tree.norm(grads)
        params, grads = before_update((self._as_updated(params), self._as_updated(grads)))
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
            # A batch that the loss cannot take must not cost the weights.
            params, opt_state, model_state, loads = jax.tree.map(
                functools.partial(_either, jnp.isfinite(metrics["loss"])),
                (optax.apply_updates(params, updates), opt_state, model_state, loads),
                (params, state.opt_state, state.model_state, jax.tree.map(jnp.zeros_like, loads)),
            )
            model = rebalanced(eqx.combine(self._as_updated(params), frozen), loads)
            if isinstance(model_state, eqx.nn.State):
                model = store_statistics(model, model_state)
            changes = {"opt_state": opt_state, "step": state.step + 1, "model_state": model_state}
            new = dataclasses.replace(state, model=model, **changes)
            return constrain_tree(new, self.mesh), metrics

    def _as_updated(self, tree: PyTree) -> PyTree:
        """With a split optimizer, gradients are scattered, and only the new weights gathered."""
        return constrain_tree(tree, self.mesh, over_data=True) if self.split_optimizer else tree

    @tuned_kernels()
    def evaluate(
        self, state: TrainState, batch: PyTree, index: UInt[Array, ""]
    ) -> tuple[Array, Metrics]:
        """`index` counts the batches of one evaluation, so that each draws noise of its own."""
        model = state.evaluation_model()
        if self._needs_whole_batch(state, model, batch):
            return self._uncut().evaluate(state, batch, index)

        def measure(batch: PyTree, key: PRNGKeyArray, old: PyTree) -> tuple[Measured, PyTree]:
            exact = functools.partial(self._measure, state, model, batch, key, old)
            return self._rounded(state, exact)[0], old

        # Negated, the unsigned index counts down from 2**32, clear of the steps' keys.
        key = jax.lax.select(index == 0, state.key, jax.random.fold_in(state.key, -index))
        count = self.accumulation_steps
        measured, _ = accumulated(measure, None, batch, key, state.model_state, count, self.mesh)
        return measured.weight, measured.metrics

    def _with_gradient(
        self,
        state: TrainState,
        params: PyTree,
        frozen: PyTree,
        batch: PyTree,
        key: PRNGKeyArray,
        model_state: PyTree,
    ) -> tuple[Measured, PyTree]:
        def objective(both: tuple[PyTree, PyTree]) -> tuple[Array, tuple[Measured, PyTree]]:
            model = counting_loads(eqx.combine(both[0], frozen), both[1])
            found = self._measure(state, model, batch, key, model_state)
            return found[0].metrics["loss"], found

        both = params, balancing_biases(eqx.combine(params, frozen), params)
        if self._computes_in_float16(state):
            gradient = functools.partial(scaled_gradient, objective, both)
        else:
            gradient = functools.partial(jax.grad(objective, has_aux=True), both)
        (grads, loads), (measured, new_state) = or_portable(lambda: self._rounded(state, gradient))
        # For a complex weight, JAX gives the conjugate of the direction of steepest ascent.
        grads = jax.tree.map(jnp.conj, grads)
        is_last = self.accumulation_steps == 1
        grads = constrain_tree(grads, self.mesh, over_data=self.split_optimizer and is_last)
        loads = jax.tree.map(lambda load: load / measured.weight, loads)  # a mean, like the others
        return Measured(measured.weight, measured.metrics | {LOADS: loads}, grads), new_state

    def _rounded(self, state: TrainState, function: Callable[[], T]) -> T:
        dtype = self.precision(state)
        return with_rounded_products(function, dtype) if is_half(dtype) else function()

    def _computes_in_float16(self, state: TrainState) -> bool:
        if (dtype := self.precision(state)) is not None:
            return jnp.dtype(dtype) == jnp.float16
        return any(x.dtype == jnp.float16 for x in arrays_in(state.model))

    def _uncut(self) -> "Step":
        return dataclasses.replace(self, accumulation_steps=1, parts=self.accumulation_steps)

    def _needs_whole_batch(self, state: TrainState, model: PyTree, batch: PyTree) -> bool:
        """If the loss says so. One that cannot be cut for another reason is refused."""
        rows, shared = eqx.partition(batch, lambda x: x.ndim > 0)

        def loss(rows: PyTree, key: PRNGKeyArray) -> Metrics:
            whole = eqx.combine(rows, shared)
            measure = functools.partial(self._measure, state, model, whole, key, state.model_state)
            return self._rounded(state, measure)[0].metrics

        if self.accumulation_steps == 1:
            return False
        count = microbatch_count(rows, self.accumulation_steps)
        program, metrics = jax.make_jaxpr(loss, return_shape=True)(rows, state.key)
        if UNCUT not in metrics and count > 1:
            refuse_tables(program.jaxpr, rows)
        return UNCUT in metrics

    def _measure(
        self, state: TrainState, model: PyTree, batch: PyTree, key: PRNGKeyArray, old: PyTree
    ) -> tuple[Measured, PyTree]:
        """The loss's means, and the model's state that follows `old`."""
        if (dtype := self.precision(state)) is not None:
            model = in_precision(model, dtype)
        model = self.observe(model)
        with in_parts(self.parts):
            result = call_loss(self.loss_fn, model, constrain_batch(batch), key, old, state.step)
        loss = _checked(result, old)
        weight = max(lengths_of(batch), default=1) if loss.weight is None else loss.weight
        metrics = {"loss": loss.value, **(loss.metrics or {})}
        for message, holds in (loss.refusals or {}).items():
            metrics[REFUSAL + message] = jnp.any(holds)
            metrics["loss"] = jnp.where(jnp.any(holds), jnp.nan, metrics["loss"])
        if loss.confusion is not None:  # as a mean, like the others
            metrics[CONFUSION] = jnp.asarray(loss.confusion) / weight
        if loss.matches is not None:
            metrics[MATCHES] = jnp.asarray(loss.matches) / weight
        if loss.whole_batch and self.accumulation_steps > 1:
            metrics[UNCUT] = 0
        weight, means = jax.tree.map(
            lambda x: jnp.asarray(x, jnp.result_type(float)), (weight, metrics)
        )
        new_state = jax.tree.map(
            lambda new, old: _unless_undefined(_like(new, old), old, weight), loss.state, old
        )
        return Measured(jnp.asarray(weight), means, None), new_state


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


def _as_filter(trainable: Any, model: PyTree) -> PyTree:
    patterns = [trainable] if isinstance(trainable, str) else trainable
    if not isinstance(patterns, list | tuple) or not all(isinstance(x, str) for x in patterns):
        return trainable
    paths = [leaf.path for leaf in weights_in(model)]
    chosen = {path for pattern in patterns for path in matching(f"{pattern}.**", paths)}
    return jax.tree.map_with_path(lambda keys, _: path_name(keys) in chosen, model)


def _check_wide(params: PyTree) -> None:
    if narrow := [leaf.path for leaf in weights_in(params) if is_half(leaf.value.dtype)]:
        raise UsageError(
            f"This state holds {first_few(narrow, 2)} in half precision, which would round small "
            "updates away. Make it with trainer.init(model), which trains float32 copies."
        )


def _either(takes_new: Array, new: Any, old: Any) -> Any:
    return jnp.where(takes_new, _like(new, old), old) if eqx.is_array(old) else new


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
