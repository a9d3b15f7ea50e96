"""Putting models on devices and taking them off."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array, PRNGKeyArray, PyTree

from zoo._base import UsageError
from zoo._sharding.layouts import array_shardings, arrays_in, with_arrays
from zoo._sharding.mesh import is_tracing, mesh_from, sizes_of

T = TypeVar("T")


def mesh_of(tree: PyTree) -> Mesh:
    """The mesh that a tree's arrays are on; for unplaced ones, that of their one device."""
    shardings = [x.sharding for x in arrays_in(tree) if isinstance(x, jax.Array)]
    for sharding in shardings:
        if isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh):
            sizes_of(sharding.mesh)
            return sharding.mesh
    return mesh_from({}, list(shardings[0].device_set) if shardings else jax.local_devices())


def is_key(x: Any) -> bool:
    return jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def check_alive(arrays: list[Any]) -> None:
    # Using a donated array can crash the process on JAX 0.10.
    if any(isinstance(x, jax.Array) and x.is_deleted() for x in arrays):
        raise UsageError(
            "These arrays were donated to an earlier step and no longer exist.\n"
            "Use the state that step or fit returned, or pass donate=False to the Trainer."
        )


def put(x: Any, sharding: NamedSharding) -> Array:
    """Places one array from anywhere. The result may share memory with a JAX array, not NumPy's."""
    if isinstance(x, jax.Array):
        if sharding.is_fully_addressable and x.is_fully_addressable:
            return jax.device_put(x, sharding)
        if x.sharding.device_set == sharding.device_set:
            return jax.device_put(x, sharding)
        if is_key(x):
            data = put(jax.random.key_data(x), sharding)
            return jax.random.wrap_key_data(data, impl=jax.random.key_impl(x))
    whole = np.asarray(to_host(x) if isinstance(x, jax.Array) else x)
    return jax.make_array_from_callback(whole.shape, sharding, lambda at: np.array(whole[at]))


@jax.jit
def _copy(arrays: list[Array]) -> list[Array]:
    return [jnp.copy(x) for x in arrays]


def place_copies(arrays: list[Any], shardings: list[NamedSharding], mesh: Mesh) -> list[Array]:
    check_alive(arrays)
    if any(isinstance(x, jax.ShapeDtypeStruct) for x in arrays):
        raise UsageError("This tree holds only shapes. Make its arrays with zoo.init_sharded.")
    placed = [put(x, sharding) for x, sharding in zip(arrays, shardings, strict=True)]
    # device_put may alias its input, which donating the result would then delete.
    shared = [i for i, x in enumerate(arrays) if isinstance(x, jax.Array)]
    with jax.set_mesh(mesh):
        for i, copy in zip(shared, _copy([placed[i] for i in shared]), strict=True):
            placed[i] = jax.device_put(copy, shardings[i])
    return placed


def constrain_tree(tree: T, mesh: Mesh, *, warn: bool = False, over_data: bool = False) -> T:
    shardings = array_shardings(tree, mesh, warn=warn, over_data=over_data)
    return with_arrays(tree, jax.lax.with_sharding_constraint(arrays_in(tree), shardings))


def shard(model: T, mesh: Mesh) -> T:
    """Splits a model, its gradients or its optimizer state as the annotations say.

    Outside `jit` this returns a placed copy. Inside, it applies `with_sharding_constraint`.

    Args:
        model: any tree of those, from any devices.
        mesh: from `zoo.make_mesh`; inside `jit`, also `jax.sharding.get_abstract_mesh()`.
    """
    if is_tracing(model):
        return constrain_tree(model, mesh, warn=True)
    shardings = array_shardings(model, mesh, warn=True)
    return with_arrays(model, place_copies(arrays_in(model), shardings, mesh))


def init_sharded(make: Callable[[PRNGKeyArray], T], mesh: Mesh, *, key: PRNGKeyArray) -> T:
    """`make(key)`, with each device computing only its own part of each weight.

    Args:
        make: from a key to a model.
        mesh: from `zoo.make_mesh`.
        key: gives the same weights on every mesh.
    """
    return init_from(make, mesh, key)


def init_from(make: Callable[..., T], mesh: Mesh, key: PRNGKeyArray, *given: PyTree) -> T:
    """`make(key, *given)`, born sharded. `given` is on the mesh already, and is donated."""

    def constrained(key: PRNGKeyArray, *given: PyTree) -> T:
        return constrain_tree(make(key, *given), mesh, warn=True)

    sizes_of(mesh)
    if is_tracing(key):
        return constrained(key, *given)
    key = put(key, NamedSharding(mesh, PartitionSpec()))
    with jax.set_mesh(mesh):
        model = eqx.filter_jit(constrained, donate="all-except-first")(key, *given)
    # Nothing moves: this only spells each sharding as shardings_of does.
    return with_arrays(model, jax.device_put(arrays_in(model), array_shardings(model, mesh)))


def to_host(tree: T) -> T:
    """Every array as a whole NumPy copy; random keys as their raw data.

    With several hosts, each of them must make the call.

    Args:
        tree: any tree. Leaves that are not JAX arrays stay as they are.
    """

    def fetch(x: Any) -> Any:
        if not isinstance(x, jax.Array):
            return x
        x = jax.random.key_data(x) if is_key(x) else x
        if x.is_fully_addressable or x.is_fully_replicated:
            return np.array(x)
        return multihost_utils.process_allgather(x, tiled=True)

    check_alive(arrays_in(tree))
    return jax.tree.map(fetch, tree)
