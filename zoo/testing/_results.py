"""Checking what a model or any function gives."""

from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
from jax.sharding import Mesh, NamedSharding
from jaxtyping import PRNGKeyArray, PyTree

from zoo._base import UsageError
from zoo._kernels import Form
from zoo._parallel import batched
from zoo._sharding import (
    array_shardings,
    arrays_in,
    as_arrays,
    batch_sharding,
    is_key,
    weights_in,
    with_arrays,
)
from zoo.testing._check import Check
from zoo.testing._closures import unplaced
from zoo.testing._judge import Judge
from zoo.testing._meshes import Meshes
from zoo.testing._mismatch import Difference
from zoo.testing._program import Results, Subject, Watch
from zoo.testing._shards import check_must_split, check_shards
from zoo.testing._values import hides_faults, on_host, perturbed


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
        rtol: a share of an array's largest element, to allow beyond the measured rounding.
        atol: likewise, as a difference. With both, their sum is the bound, and nothing is measured.
        must_split: patterns of weights that must be split over all of `tensor` and `fsdp`.
        kernels: which forms of zoo's kernels run on the meshes: "cpu", "accelerator", "plain"
            or "reference". By default those of these devices, and those that accelerators get.
        key: for dropout.
        kwargs: further arguments of the model.

    Returns:
        The largest difference of each array, on each mesh and with each form of the kernels.

    Raises:
        Mismatch: names the faulty layer and line.
    """
    model = unplaced(model) if not arrays_in(model) else model
    inputs, static = eqx.partition((batched_inputs, kwargs), eqx.is_array)
    key = jax.random.key(0) if key is None else key

    def forward(arguments: PyTree, mesh: Mesh, watch: Watch) -> Results:
        model, key, inputs = arguments
        positional, keywords = eqx.combine(inputs, static)
        return {"output": batched(watch(model))(*positional, key=key, **keywords)}

    def shardings(mesh: Mesh) -> list[NamedSharding]:
        return weights_and_batch_on(mesh, model, key, arguments[2])

    def inspect(arguments: PyTree, results: Results, mesh: Mesh) -> None:
        check_shards(arguments[0], mesh)
        check_must_split(arguments[0], mesh, must_split)

    arguments = model, key, as_arrays(inputs)
    subject = Subject(forward, forward, arguments, shardings, "model", inspect=inspect)
    check = Check(subject, model, Judge(rtol, atol))
    add_given_and_perturbed(check, is_weight=[True] * len(arrays_in(model)))
    return check.on_all(meshes, kernels)


def assert_same_results(
    function: Callable[..., Any],
    *arguments: Any,
    meshes: Meshes = None,
    rtol: float | None = None,
    atol: float | None = None,
    kernels: Sequence[Form] | None = None,
) -> list[Difference]:
    """Checks that any function, such as your own step, gives one device's results on each mesh.

    It runs under `jit`, with each mesh set in turn. Where it needs the mesh, it takes
    `jax.sharding.get_abstract_mesh()`. A result that is an argument with a small change, as new
    weights are, is judged by that change.

    Args:
        function: is called as `function(*arguments)`.
        arguments: modules, also those in an optimizer's state, are placed by their annotations.
            Other arrays are split as a batch is. They are left as they are, even if donated.
        meshes: one or several; by default a few that cover each axis that the function can use.
        rtol: as in `assert_same_outputs`.
        atol: likewise.
        kernels: likewise; by default only "plain", which layers have in your own code.

    Returns:
        The largest difference of each array, on each mesh and with each form of the kernels.

    Raises:
        Mismatch: names the faulty layer and line.
    """
    if not callable(function):
        raise UsageError(f"assert_same_results takes a function, not a {type(function).__name__}.")
    given = (function if arrays_in(function) else unplaced(function), *arguments)
    in_modules = _are_in_modules(given)

    def call(given: PyTree, mesh: Mesh, watch: Watch) -> Results:
        function, *arguments = jax.tree.map(
            lambda x: watch(x) if _is_model(x) else x, given, is_leaf=_is_model
        )
        return {"result": function(*arguments)}

    def shardings(mesh: Mesh) -> list[NamedSharding]:
        annotated = array_shardings(given, mesh, warn=True)
        return [
            sharding
            if is_weight or leaf.follows or is_key(leaf.value)
            else batch_sharding(leaf.shape, mesh)
            for leaf, sharding, is_weight in zip(
                weights_in(given), annotated, in_modules, strict=True
            )
        ]

    check = Check(
        Subject(call, call, given, shardings, holds_updates=True), given, Judge(rtol, atol)
    )
    is_weight = [
        in_module and leaf.follows is None
        for leaf, in_module in zip(weights_in(given), in_modules, strict=True)
    ]
    add_given_and_perturbed(check, is_weight)
    return check.on_all(meshes, ["plain"] if kernels is None else kernels)


def weights_and_batch_on(
    mesh: Mesh, weights: PyTree, shared: PyTree, batch: PyTree
) -> list[NamedSharding]:
    whole = [batch_sharding((), mesh) for _ in arrays_in(shared)]
    rows = [batch_sharding(x.shape, mesh) for x in arrays_in(batch)]
    return [*array_shardings(weights, mesh, warn=True), *whole, *rows]


def add_given_and_perturbed(check: Check, is_weight: Sequence[bool]) -> None:
    """`is_weight` describes the first arrays of the arguments. The rest are not."""
    arrays = on_host(check.subject.arguments)
    check.add("", arrays)
    leaves = weights_in(with_arrays(check.subject.arguments, arrays))
    chosen = [i < len(is_weight) and is_weight[i] and hides_faults(x) for i, x in enumerate(leaves)]
    if any(chosen):
        check.add_perturbed(lambda size: perturbed(leaves, chosen, size))


def _is_model(x: Any) -> bool:
    """A `TrainState` is a module too, but its model and its moments must be marked alike."""
    return isinstance(x, eqx.Module) and callable(x)


def _are_in_modules(tree: PyTree) -> list[bool]:
    parts = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, eqx.Module))
    return [isinstance(part, eqx.Module) for part in parts for _ in arrays_in(part)]
