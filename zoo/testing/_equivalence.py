"""The two assertions."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from zoo._base import ShardingWarning, UsageError, check_count
from zoo._kernels import Form, tuned_form, using
from zoo._parallel import batched
from zoo._sharding import (
    COMMON_AXES,
    arrays_in,
    as_arrays,
    factorings,
    mesh_from,
    place_batch,
    shard,
    sizes_of,
    to_host,
    usable_axes,
    warn_idle_axes,
)
from zoo._train import Trainer, TrainState, for_trainer
from zoo.nn import build_global_tables, has_global_tables
from zoo.testing import _rounding as rounding
from zoo.testing._compare import Comparison, Difference, Inconclusive, TooDifferent, Trial
from zoo.testing._shards import check_must_split, check_shards

Meshes = Mesh | Sequence[Mesh] | None


def _device_count() -> int:
    if jax.device_count() == 1:
        raise UsageError(
            "There is only one device, so there is nothing to compare it with.\n"
            "Call zoo.use_cpu_devices(8) first: at the top of the script, or in conftest.py."
        )
    return jax.device_count()


def every_mesh(model: PyTree) -> list[Mesh]:
    axes = dict.fromkeys([*COMMON_AXES, *usable_axes(model)])
    counts = range(2, _device_count() + 1)
    return [mesh_from(sizes) for n in counts for sizes in factorings(n, list(axes))]


def _usual_meshes(model: PyTree) -> list[Mesh]:
    """Each axis that the model can use, the common ones mixed, and a size that is odd."""
    count = min(_device_count(), 8)
    candidates = [{"data": count}, {"fsdp": min(count, 4)}, {"tensor": 2}, {"tensor": 4}]
    candidates += [{"data": 2, "tensor": 3}, {"data": 2, "fsdp": 2, "tensor": 2}]
    if count < 8:
        candidates.append({"data": 2, "tensor": 2})
    candidates += [{axis: 2} for axis in usable_axes(model) if axis not in COMMON_AXES]
    return [mesh_from(sizes) for sizes in candidates if math.prod(sizes.values()) <= count]


def _trials(meshes: Meshes, kernels: Sequence[Form] | None, model: PyTree) -> list[Trial]:
    if meshes is None:
        meshes = _usual_meshes(model)
    if kernels is None:
        kernels = list(dict.fromkeys([tuned_form(), "accelerator"]))
    listed = [meshes] if isinstance(meshes, Mesh) else list(meshes)
    if not listed or not kernels:
        raise UsageError(
            f"{'kernels' if listed else 'meshes'} is empty, so nothing would be checked. Leave it "
            "out for a default."
        )
    for mesh in listed:
        sizes_of(mesh)
    forms: Any = [kernels] if isinstance(kernels, str) else kernels
    return [Trial(mesh, form) for mesh in listed for form in forms]


@contextlib.contextmanager
def _running(form: Form) -> Iterator[None]:
    """By default, accelerators compute float32 products with fewer bits than the check allows."""
    precision = None if jax.default_backend() == "cpu" else "highest"
    with using(form), jax.default_matmul_precision(precision):
        yield


@contextlib.contextmanager
def _naming(trial: Trial, quiet: bool) -> Iterator[None]:
    """Names the mesh in any error. Meshes that we chose are awkward on purpose: no warnings."""
    with warnings.catch_warnings():
        if quiet:
            warnings.simplefilter("ignore", ShardingWarning)
        try:
            yield
        except AssertionError:
            raise
        except Exception as error:
            error.add_note(f"This happened on {trial.describe()}.")
            raise


def assert_same_outputs(
    model: Callable[..., Any],
    *batched_inputs: PyTree,
    meshes: Meshes = None,
    rtol: float | None = None,
    atol: float | None = None,
    key: PRNGKeyArray | None = None,
    must_split: Sequence[str] = (),
    kernels: Sequence[Form] | None = None,
    **kwargs: Any,
) -> list[Difference]:
    """Checks that a model's outputs on each mesh are those of one device with reference kernels.

    It also fails on NaN, and on a weight that is not split as its annotation and the mesh say.

    Args:
        model: is called as `zoo.batched(model)(*batched_inputs, key=key, **kwargs)`.
        batched_inputs: each with a row for every example.
        meshes: one or several; by default a few that cover each axis that the model can use.
        rtol: relative to an array's largest element; by default 1e-4, or 0.06 in half precision.
        atol: by default 1e-6, or 0.002 in half precision.
        must_split: patterns of weights that must be split over all of `tensor` and `fsdp`.
        kernels: which forms of zoo's kernels run on the meshes: "cpu", "accelerator", "plain"
            or "reference". By default those of these devices, and those that accelerators get.
        key: for dropout.
        kwargs: further arguments of the model.

    Returns:
        The largest difference of each array, on each mesh and with each form of the kernels.
    """
    arguments, static = eqx.partition((batched_inputs, kwargs), eqx.is_array)
    arguments = to_host(as_arrays(arguments))
    dtypes = [x.dtype for x in arrays_in((model, arguments))]
    comparison = Comparison.for_precision(dtypes, rtol, atol)
    key = jax.random.key(0) if key is None else key

    @eqx.filter_jit
    def forward(model: Any, arguments: PyTree, key: PRNGKeyArray) -> PyTree:
        inputs, kwargs = eqx.combine(arguments, static)
        return batched(model)(*inputs, key=key, **kwargs)

    def run(trial: Trial) -> PyTree:
        placed = shard(model, trial.mesh)
        check_shards(placed, trial.mesh)
        check_must_split(placed, trial.mesh, must_split)
        inputs = place_batch(arguments, trial.mesh), shard(key, trial.mesh)
        with jax.set_mesh(trial.mesh), _running(trial.kernels):
            return to_host(forward(placed, *inputs))

    if has_global_tables(model):
        build_global_tables(forward, model, arguments, key)
    trials, expected = _trials(meshes, kernels, model), run(Trial(mesh_from({}), "reference"))
    if not arrays_in(expected):
        raise UsageError("The model returns no array, so there is nothing to compare.")
    for trial in trials:
        with _naming(trial, quiet=meshes is None):
            warn_idle_axes(model, trial.mesh)
            comparison.check("output", run(trial), expected, trial)
    return comparison.differences


def _exchanging(swap: bool) -> optax.GradientTransformation:
    """Keeps the gradients as its state. With `swap`, passes on the ones that it found there."""

    def update(grads: PyTree, state: Any, params: PyTree = None) -> tuple[PyTree, Any]:
        return state.trace if swap else grads, optax.TraceState(grads)

    return optax.GradientTransformation(optax.trace(0.0).init, update)


def assert_same_training(
    model: PyTree,
    loss_fn: Callable[..., Any],
    batch: PyTree,
    meshes: Meshes = None,
    optimizer: optax.GradientTransformation | None = None,
    model_state: PyTree = None,
    rtol: float | None = None,
    atol: float | None = None,
    *,
    steps: int = 2,
    key: PRNGKeyArray | None = None,
    must_split: Sequence[str] = (),
    kernels: Sequence[Form] | None = None,
    **trainer_options: Any,
) -> list[Difference]:
    """Checks real `Trainer` steps on each mesh against one device with reference kernels.

    It compares the loss and metrics, the gradients, the model's state, and the weights and
    optimizer state that result. Splits are checked as in `assert_same_outputs`.

    One device repeats each step from the mesh's own state and then applies the mesh's gradients.
    Adam turns a gradient of pure rounding noise into a full-sized update, so comparing two
    separate runs would need a tolerance wide enough to hide real faults.

    Args:
        model: any Equinox model.
        loss_fn: as in `Trainer`.
        batch: every step is on this one.
        optimizer: by default AdamW.
        model_state: the model's `eqx.nn.State`, if it has one.
        steps: how many to take.
        key: the source of the steps' randomness.
        meshes: one or several; by default a few that cover each axis that the model can use.
        rtol: relative to an array's largest element; by default 1e-4, or 0.06 in half precision.
        atol: by default 1e-6, or 0.002 in half precision.
        must_split: patterns of weights that must be split over all of `tensor` and `fsdp`.
        kernels: which forms of zoo's kernels run on the meshes: "cpu", "accelerator", "plain"
            or "reference". By default those of these devices, and those that accelerators get.
        trainer_options: `accumulation_steps`, `compute_dtype` and `trainable`.

    Returns:
        The largest difference of each array, on each mesh and with each form of the kernels.
    """
    check_count("steps", steps)
    optimizer = optax.adamw(1e-2) if optimizer is None else optimizer
    key = jax.random.key(0) if key is None else key
    dtypes = [x.dtype for x in arrays_in(model)] + [trainer_options.get("compute_dtype") or "f4"]
    comparison = Comparison.for_precision(dtypes, rtol, atol)

    def trainer_on(mesh: Mesh, swap: bool, **changes: Any) -> Trainer:
        chain = optax.chain(_exchanging(swap), for_trainer(optimizer))
        return Trainer(loss_fn, chain, mesh, donate=False, **trainer_options | changes)

    def doubt(before: TrainState, same: TrainState) -> str | None:
        """Why a difference proves nothing, if rounding alone moves one device's gradients far."""
        dtype = trainer_options.get("compute_dtype")
        if dtype is not None and jnp.dtype(dtype) == jnp.float64:
            return None
        with _running("reference"):
            if dtype is None:
                other, _ = reference.step(rounding.nudged(before), batch)
                share, reason = rounding.OF_FLOAT32
            else:
                other, _ = trainer_on(mesh_from({}), True, compute_dtype=None).step(before, batch)
                share, reason = rounding.OF_COMPUTE_DTYPE
        gradients = same.opt_state[0].trace, other.opt_state[0].trace
        return reason if rounding.exceeds(share, comparison, *gradients) else None

    reference = trainer_on(mesh_from({}), swap=True)
    for trial in _trials(meshes, kernels, model):
        with _naming(trial, quiet=meshes is None):
            trainer = trainer_on(trial.mesh, swap=False)
            state = trainer.init(model, key=key, model_state=model_state)
            for step in range(1, steps + 1):
                with _running(trial.kernels):
                    new, metrics = trainer.step(state, batch)
                before = dataclasses.replace(
                    state, opt_state=(new.opt_state[0], state.opt_state[1])
                )
                with _running("reference"):
                    same, expected = reference.step(before, batch)
                for kind, *pair in (
                    ("loss", metrics.pop("loss"), expected.pop("loss")),
                    ("metric", metrics, expected),
                    ("gradient of", new.opt_state[0].trace, same.opt_state[0].trace),
                    ("model state", new.model_state, same.model_state),
                    ("weight", new.model, same.model),
                    ("optimizer state", *({"opt_state": s.opt_state[1]} for s in (new, same))),
                ):
                    try:
                        comparison.check(kind, pair[0], pair[1], trial, f" at step {step}")
                    except TooDifferent as error:
                        if kind == "gradient of" and (reason := doubt(before, same)):
                            raise Inconclusive(f"{error} {reason}") from None
                        raise
                check_shards(new.model, trial.mesh, new.opt_state)
                check_must_split(new.model, trial.mesh, must_split)
                state = new
    return comparison.differences
