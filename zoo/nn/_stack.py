"""Many layers of one shape, compiled once."""

import dataclasses
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, PyTree

from zoo._base import UsageError, check_count, takes, with_fields
from zoo._kernels import Remat, check_remat, rematerialised
from zoo._parallel import BATCH_AXIS, is_mapped, pipelined, stage_count
from zoo._sharding import (
    BATCH_AXES,
    ambient_sizes,
    arrays_in,
    count_of,
    gathered,
    map_modules,
    stacked_field,
)
from zoo.nn._caching import call_cached, new_cache
from zoo.nn._layer_inputs import check_rows, layer_count
from zoo.nn._parts import call_with_loss


class Stack(eqx.nn.StatefulLayer):
    """Layers of one shape, applied in turn by a scan, and so compiled once.

    `layers` is one layer whose arrays have a leading layer axis; `stack[i]` is layer `i`. Under
    `zoo.batched`, the `pipeline` axis cuts the layers into stages.

    Args:
        make_layer: from a key to one layer, whose output has the shape of its input.
        depth: the number of layers.
        remat: with True, the backward pass keeps only each layer's input, and computes the rest
            again. "products" also keeps the products with weights, and "offload" keeps the inputs
            in the host's memory. Or one of `jax.checkpoint_policies`.
        key: for the initial values.

    Example:
        `zoo.nn.Stack(lambda key: zoo.nn.FeedForward(64, 256, key=key), 12, key=key)`
    """

    layers: Any = stacked_field()
    remat: Remat = eqx.field(static=True)
    _depth_without_arrays: int = eqx.field(static=True)

    _per_token_parts = ()

    def __init__(
        self,
        make_layer: Callable[[PRNGKeyArray], Any],
        depth: int,
        *,
        remat: Remat = False,
        key: PRNGKeyArray,
    ):
        check_count("depth", depth)
        check_remat(remat)
        self.layers = eqx.filter_vmap(lambda key: make_layer(key))(jax.random.split(key, depth))
        self.remat, self._depth_without_arrays = remat, depth

    @property
    def depth(self) -> int:
        """The number of layers, also after their arrays have been cut."""
        arrays = arrays_in(self.layers)
        return arrays[0].shape[0] if arrays else self._depth_without_arrays

    def __len__(self) -> int:
        return self.depth

    def __getitem__(self, index: int) -> Any:
        index = range(self.depth)[index]
        return jax.tree.map(lambda x: x[index] if eqx.is_array(x) else x, self.layers)

    def init_cache(self, capacity: int, *, memory: Array | None = None) -> PyTree:
        """The layers' caches, stacked. `capacity` and `memory` are as in `Block.init_cache`."""
        each = eqx.filter_vmap(
            lambda layer: new_cache(layer, capacity, memory), axis_size=len(self)
        )
        return each(self.layers)

    def __call__(
        self,
        x: PyTree,
        state: eqx.nn.State | None = None,
        *,
        cache: PyTree = None,
        key: PRNGKeyArray | None = None,
        **kwargs: Any,
    ) -> Any:
        """Applies the layers in turn.

        Args:
            x: the first layer's input.
            state: the layers' state, if they have one.
            cache: from `init_cache`, for layers without a state.
            key: is split among the layers.
            kwargs: go to every layer. Of `layer_inputs`, each gets its own rows.

        Returns:
            The output; with a `state` or a `cache`, that and the new one.
        """
        if cache is not None:
            if state is not None:
                raise UsageError("A Stack takes a state or a cache, but not both.")
            return self.scan(_continue_layer, x, each=cache, key=key, **kwargs)

        def apply(layer: Any, x: PyTree, key: Any, each: Any = None, **kwargs: Any) -> Any:
            if key is not None and takes(layer, "key"):
                kwargs["key"] = key
            return (layer(x, **kwargs), None) if each is None else layer(x, state=each, **kwargs)

        if not isinstance(state, eqx.nn.State):  # None, or eqx.nn.Sequential's placeholder
            x = self.scan(apply, x, key=key, **kwargs)[0]
            return x if state is None else (x, state)
        x, each = self.scan(apply, x, each=state.substate(self.layers), key=key, **kwargs)
        return x, state.update(each)

    def with_loss(
        self, x: Float[Array, "time dim"], *, key: PRNGKeyArray | None = None, **kwargs: Any
    ) -> tuple[Float[Array, "time dim"], Float[Array, ""]]:
        """The output, and the mean of the layers' auxiliary losses, or 0 if they have none.

        `x`, `key` and `kwargs` are as in a call.
        """
        x, losses = self.scan(call_with_loss, x, key=key, **kwargs)
        return x, losses.mean()

    def scan(
        self,
        apply: Callable[..., tuple[PyTree, PyTree]],
        x: PyTree,
        *,
        each: PyTree = None,
        key: PRNGKeyArray | None = None,
        **kwargs: Any,
    ) -> tuple[PyTree, PyTree]:
        """Runs `x, out = apply(layer, x, key=key, **kwargs)` for each layer.

        Args:
            apply: that function.
            x: the first layer's input.
            each: arrays with a leading layer axis, such as caches. If given, `apply` gets its
                layer's slice of them as the keyword `each`.
            key: is split among the layers.
            kwargs: go to every call of `apply`. Pass an example's arrays here: for one that `apply`
                closes over, a pipeline runs the whole batch once for each example.

        Returns:
            The last `x`, and every layer's `out`, stacked.
        """
        arrays, static = eqx.partition(self.layers, eqx.is_array)
        shared = dict(kwargs)
        if (rows := shared.pop("layer_inputs", None)) is not None:
            check_rows(rows, self._layer_count)
            rows = rows.reshape(self.depth, -1, *rows.shape[1:])
        data, settings = eqx.partition(shared, eqx.is_array)
        # As raw data, since the pipeline moves them with operations that keys do not support.
        keys = None if key is None else jax.random.key_data(jax.random.split(key, self.depth))
        kind = None if key is None else jax.random.key_impl(key)
        output_types: list[Any] = []

        def run(
            x: PyTree, arrays: PyTree, per_layer: PyTree, data: PyTree
        ) -> tuple[PyTree, PyTree]:
            def body(x: PyTree, sliced: PyTree) -> tuple[PyTree, PyTree]:
                arrays, (bits, each, rows) = sliced
                key = None if bits is None else jax.random.wrap_key_data(bits, impl=kind)
                extra = eqx.combine(data, settings) | ({} if each is None else {"each": each})
                extra |= {} if rows is None else {"layer_inputs": rows}
                y, out = apply(gathered(eqx.combine(arrays, static)), x, key=key, **extra)
                _check_shapes(y, x)
                output_types[:] = [jnp.result_type(a) for a in jax.tree.leaves(y)]
                return jax.tree.map(lambda new, old: new.astype(old.dtype), y, x), out

            return jax.lax.scan(self._with_remat(body, x), x, (arrays, per_layer))

        if self._mesh_axes and stage_count(self.depth) > 1:
            result = pipelined(run, x, arrays, (keys, each, rows), data)
        else:
            result = run(x, arrays, (keys, each, rows), data)
        # A scan carries one type. If the layers' is the wider, the input must take it first.
        inputs, structure = jax.tree.flatten(x)
        input_types = [jnp.result_type(a) for a in inputs]
        wider = list(map(_common_type, input_types, output_types))
        if wider == input_types:
            return result
        x = jax.tree.unflatten(structure, list(map(jnp.asarray, inputs, wider)))
        return self.scan(apply, x, each=each, key=key, **kwargs)

    def is_stateful(self) -> bool:
        def is_index(x: Any) -> bool:
            return isinstance(x, eqx.nn.StateIndex)

        return any(map(is_index, jax.tree.leaves(self.layers, is_leaf=is_index)))

    @property
    def _cached_parts(self) -> list[Any]:
        return [self.layers]

    @property
    def _layer_count(self) -> int:
        # As shapes, so that no layer is copied out, and a stack inside has its own depth.
        return self.depth * layer_count(eqx.filter_eval_shape(lambda stack: stack[0], self))

    @property
    def _mesh_axes(self) -> tuple[str, ...]:
        """Layers with state need the whole batch at once, which a pipeline never has."""
        return () if self.is_stateful() else ("pipeline",)

    def _with_remat(self, body: Callable[..., Any], x: PyTree) -> Callable[..., Any]:
        if self.remat:
            return rematerialised(body, self.remat)
        if "fsdp" not in (sizes := ambient_sizes()):
            return body
        # Saved for the backward pass, gathered weights add up to the whole model. That is worth
        # a second gather, unless a layer saves more in activations anyway: about 12 of its inputs.
        examples = jax.lax.axis_size(BATCH_AXIS) if is_mapped() else 1
        inputs = examples * sum(a.size for a in jax.tree.leaves(x))
        weights = sum(a.size for a in arrays_in(self.layers)) / self.depth
        if 12 * inputs / count_of((*BATCH_AXES, "context"), sizes) >= weights:
            return body
        return jax.checkpoint(body, prevent_cse=False, policy=_all_but_constraints)


def with_remat(model: PyTree, remat: Remat) -> PyTree:
    """With this setting in each Stack, and in any config that has one."""

    def change(module: Any, _: str) -> Any:
        config = vars(module).get("config")
        if dataclasses.is_dataclass(config) and "remat" in vars(config):
            return with_fields(module, config=dataclasses.replace(config, remat=remat))  # type: ignore[type-var]
        return with_fields(module, remat=remat) if isinstance(module, Stack) else module

    return map_modules(change, model)


def _continue_layer(layer: Any, x: Array, each: PyTree, **options: Any) -> tuple[Array, PyTree]:
    return call_cached(layer, x, each, **options)


def _check_shapes(y: PyTree, x: PyTree) -> None:
    if (found := jax.tree.map(jnp.shape, y)) != (given := jax.tree.map(jnp.shape, x)):
        raise UsageError(
            f"A Stack's layer must return what the next one takes, but made {found} of {given}. "
            "Change the shape outside the Stack."
        )


def _all_but_constraints(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive is not jax.lax.sharding_constraint_p


def _common_type(first: Any, second: Any) -> Any:
    return first if first == second else jnp.promote_types(first, second)  # keys do not promote
