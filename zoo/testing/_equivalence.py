"""The two assertions."""

import contextlib
import dataclasses
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import equinox as eqx
import jax
import optax
from jax.sharding import Mesh
from jaxtyping import PRNGKeyArray, PyTree

from zoo._errors import ShardingWarning, UsageError, check_count
from zoo._parallel.batched import batched
from zoo._sharding.batch import as_arrays, place_batch
from zoo._sharding.layout import arrays_in, usable_axes, warn_idle_axes
from zoo._sharding.mesh import COMMON_AXES, describe, factorings, mesh_from, sizes_of
from zoo._sharding.placement import shard, to_host
from zoo._train.trainer import Trainer
from zoo.testing._compare import Comparison, Difference, check_must_split, check_shards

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
    candidates += [{"data": 2, "tensor": 2}] * (count < 8)
    candidates += [{axis: 2} for axis in usable_axes(model) if axis not in COMMON_AXES]
    return [mesh_from(sizes) for sizes in candidates if math.prod(sizes.values()) <= count]


def _listed(meshes: Meshes, model: PyTree) -> list[Mesh]:
    if meshes is None:
        return _usual_meshes(model)
    listed = [meshes] if isinstance(meshes, Mesh) else list(meshes)
    if not listed:
        raise UsageError(
            "meshes is empty, so nothing would be checked. Leave it out for a default."
        )
    for mesh in listed:
        sizes_of(mesh)
    return listed


@contextlib.contextmanager
def _on(mesh: Mesh, quiet: bool) -> Iterator[None]:
    """Names the mesh in any error. Meshes that we chose are awkward on purpose: no warnings."""
    with warnings.catch_warnings():
        if quiet:
            warnings.simplefilter("ignore", ShardingWarning)
        try:
            yield
        except AssertionError:
            raise
        except Exception as error:
            error.add_note(f"This happened on the mesh {describe(mesh)}.")
            raise


def assert_same_outputs(
    model: Callable[..., Any],
    *batched_inputs: PyTree,
    meshes: Meshes = None,
    rtol: float | None = None,
    atol: float | None = None,
    key: PRNGKeyArray | None = None,
    must_split: Sequence[str] = (),
    **kwargs: Any,
) -> list[Difference]:
    """Checks that `zoo.batched(model)(*batched_inputs, key=key, **kwargs)` is as on one device.

    Also fails on NaN, on a weight that is less split than its annotation and the mesh allow, and
    on one that matches a pattern of `must_split` but is not split over all of tensor and fsdp.
    Returns the largest difference of each array on each mesh.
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

    def run(mesh: Mesh) -> PyTree:
        placed = shard(model, mesh)
        check_shards(placed, mesh)
        check_must_split(placed, mesh, must_split)
        inputs = place_batch(arguments, mesh), shard(key, mesh)
        with jax.set_mesh(mesh):
            return to_host(forward(placed, *inputs))

    listed, expected = _listed(meshes, model), run(mesh_from({}))
    if not arrays_in(expected):
        raise UsageError("The model returns no array, so there is nothing to compare.")
    for mesh in listed:
        with _on(mesh, quiet=meshes is None):
            warn_idle_axes(model, mesh)
            comparison.check("output", run(mesh), expected, mesh)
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
    **trainer_options: Any,
) -> list[Difference]:
    """Checks `steps` real `Trainer` steps on each mesh against one device.

    It compares the loss and metrics, the gradients, the model's state, and the weights and
    optimizer state that result. Splits are checked as in `assert_same_outputs`. The default
    optimizer is AdamW; `trainer_options` are `accumulation_steps`, `compute_dtype` and `trainable`.

    One device repeats each step from the mesh's own state and then applies the mesh's gradients.
    Adam turns a gradient of pure rounding noise into a full-sized update, so comparing two
    separate runs would need a tolerance wide enough to hide real faults.
    """
    check_count("steps", steps)
    optimizer = optax.adamw(1e-2) if optimizer is None else optimizer
    key = jax.random.key(0) if key is None else key
    dtypes = [x.dtype for x in arrays_in(model)] + [trainer_options.get("compute_dtype") or "f4"]
    comparison = Comparison.for_precision(dtypes, rtol, atol)

    def trainer_on(mesh: Mesh, swap: bool) -> Trainer:
        chain = optax.chain(_exchanging(swap), optimizer)
        return Trainer(loss_fn, chain, mesh, donate=False, **trainer_options)

    reference = trainer_on(mesh_from({}), swap=True)
    for mesh in _listed(meshes, model):
        with _on(mesh, quiet=meshes is None):
            trainer = trainer_on(mesh, swap=False)
            state = trainer.init(model, key=key, model_state=model_state)
            for step in range(1, steps + 1):
                new, metrics = trainer.step(state, batch)
                opt_state = (new.opt_state[0], state.opt_state[1])
                same, expected = reference.step(
                    dataclasses.replace(state, opt_state=opt_state), batch
                )
                for kind, *pair in (
                    ("loss", metrics.pop("loss"), expected.pop("loss")),
                    ("metric", metrics, expected),
                    ("gradient of", new.opt_state[0].trace, same.opt_state[0].trace),
                    ("model state", new.model_state, same.model_state),
                    ("weight", new.model, same.model),
                    ("optimizer state", *({"opt_state": s.opt_state[1]} for s in (new, same))),
                ):
                    comparison.check(kind, pair[0], pair[1], mesh, f" at step {step}")
                check_shards(new, mesh)
                check_must_split(new.model, mesh, must_split)
                state = new
    return comparison.differences
