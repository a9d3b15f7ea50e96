"""Mapping a model over a batch."""

import contextlib
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.extend
import jax.numpy as jnp
import numpy as np
from jaxtyping import PRNGKeyArray, PyTree

from zoo._base import needs, position_of, takes
from zoo._kernels import is_half, taking_any_type
from zoo._sharding import (
    arrays_in,
    batch_size,
    constrain_batch,
    constrain_results,
    gathered,
    is_key,
    narrowed,
)

BATCH_AXIS = "batch"

_parts = jax.make_user_context(default_value=1)


def in_parts(count: int) -> contextlib.AbstractContextManager[None]:
    """Within this context, `batched` holds the activations of only one of so many parts."""
    return _parts(count)


def _a_part_at_a_time(
    function: Callable[..., tuple[PyTree, PyTree]], rows: PyTree, size: int, count: int
) -> tuple[PyTree, PyTree]:
    """The backward pass computes each part again, so the gradient is that of the whole batch."""
    common = []

    @jax.checkpoint
    def of_part(rows: PyTree) -> PyTree:
        with in_parts(1):
            per_example, rest = function(*constrain_batch(rows))
        common.append(rest)
        return constrain_results(per_example)

    each = -(-size // count)
    count = -(-size // each)
    order = np.minimum(np.arange(count * each), size - 1).reshape(count, each)  # the last repeats
    parts = jax.lax.map(of_part, jax.tree.map(lambda x: jnp.asarray(x)[order], rows))
    return jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:])[:size], parts), common[0]


def _is_state(x: Any) -> bool:
    return isinstance(x, eqx.nn.State)


def is_mapped(axis: str = BATCH_AXIS) -> bool:
    """Whether the caller is inside a vmap with this axis name."""
    try:
        jax.lax.axis_size(axis)
    except NameError:
        return False
    except jax.extend.core.InconclusiveDimensionOperation:  # its size is a symbol, in an export
        return True
    return axis not in jax.sharding.get_abstract_mesh().axis_names  # else it is a shard_map's


def _key_for_each(key: PRNGKeyArray, size: int) -> PRNGKeyArray:
    """One key is split. Keys that are split already stay as they are."""
    is_one = key.ndim == (0 if is_key(key) else 1)
    return jax.random.split(key, size) if is_one else key


def _with_positional_key_split(model: Any, inputs: tuple[Any, ...], size: int) -> tuple[Any, ...]:
    """Shared like other scalars, it would give every example the same dropout."""
    at = position_of(model, "key")
    if at is None or at >= len(inputs) or not is_key(inputs[at]):
        return inputs
    return (*inputs[:at], _key_for_each(inputs[at], size), *inputs[at + 1 :])


def _lacks_key(model: Any, inputs: tuple[Any, ...]) -> bool:
    at = position_of(model, "key")
    return needs(model, "key") and (at is None or at >= len(inputs))


def _is_per_example(x: Any) -> bool:
    return eqx.is_array(x) and jnp.ndim(x) > 0


def _as_jax_takes_it(x: Any) -> Any:
    return narrowed(x, "An input") if isinstance(x, np.ndarray) else x


def batched(model: Callable[..., Any]) -> Callable[..., Any]:
    """Maps a single-example model over the leading axis of its array arguments.

    The mapped axis is named "batch", and stays split over the mesh that `jax.set_mesh` set.

    Args:
        model: any callable that takes one example.

    Returns:
        A function of the model's arguments, each with a row for every example. Each example gets
        its own `key`: give one to split, or one for each. An `eqx.nn.State`, scalars and other
        arguments are shared.

    Example:
        `logits = zoo.batched(model)(images, key=key)`
    """

    def call(*inputs: Any, key: PRNGKeyArray | None = None, **kwargs: Any) -> Any:
        size = batch_size(eqx.filter((inputs, kwargs), _is_per_example, is_leaf=_is_state))
        inputs = _with_positional_key_split(model, inputs, size)
        if key is None and _lacks_key(model, inputs):
            kwargs["key"] = None
        mapped, shared = eqx.partition((inputs, kwargs), _is_per_example, is_leaf=_is_state)
        keys = _key_for_each(key, size) if key is not None and takes(model, "key") else None
        mapped = jax.tree.map(_as_jax_takes_it, mapped)
        has_half_weights = any(is_half(x.dtype) for x in arrays_in(model) if not is_key(x))
        ready = gathered(taking_any_type(model) if has_half_weights else model)

        def one(mapped: PyTree, key: PRNGKeyArray | None) -> tuple[PyTree, PyTree]:
            # A State can be used once; the copy leaves the caller's intact.
            inputs, kwargs = eqx.combine(
                mapped, jax.tree.map(lambda x: x, shared), is_leaf=_is_state
            )
            out = ready(*inputs, **kwargs, **({} if key is None else {"key": key}))
            return eqx.partition(out, eqx.is_array, is_leaf=_is_state)

        # Not spmd_axis_name, which raises around a layer's own partial-manual shard_map. The
        # split reaches every activation from the constraints at the two ends.
        over_batch = eqx.filter_vmap(one, out_axes=(0, None), axis_name=BATCH_AXIS)
        # A layer with a state may need its statistics of the whole batch.
        has_state = any(map(_is_state, jax.tree.leaves(shared, is_leaf=_is_state)))
        if _parts.value > 1 and not has_state:
            per_example, common = _a_part_at_a_time(over_batch, (mapped, keys), size, _parts.value)
        else:
            per_example, common = over_batch(*constrain_batch((mapped, keys)))
        return eqx.combine(constrain_results(per_example), common, is_leaf=_is_state)

    return call
