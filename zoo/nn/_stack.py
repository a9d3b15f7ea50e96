"""Many layers of one shape, compiled once."""

from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PRNGKeyArray, PyTree

from zoo._errors import UsageError, check_count
from zoo._parallel.batched import BATCH_AXIS, is_mapped
from zoo._parallel.inspection import takes
from zoo._parallel.pipeline import pipelined, stage_count
from zoo._sharding.annotations import stacked_field
from zoo._sharding.constraints import gathered
from zoo._sharding.layout import arrays_in, count_of
from zoo._sharding.mesh import ambient_sizes
from zoo._sharding.split import BATCH_AXES


class Stack(eqx.nn.StatefulLayer):
    """`depth` layers from `make_layer(key)`, applied in turn by a scan.

    `layers` is one layer whose arrays have a leading layer axis; `stack[i]` is layer `i`. With
    `remat`, the backward pass keeps only each layer's input and computes the rest again.
    Under `zoo.batched`, the `pipeline` axis cuts the layers into stages.
    """

    layers: Any = stacked_field()
    depth: int = eqx.field(static=True)
    remat: bool = eqx.field(static=True)

    def __init__(
        self,
        make_layer: Callable[[PRNGKeyArray], Any],
        depth: int,
        *,
        remat: bool = False,
        key: PRNGKeyArray,
    ):
        check_count("depth", depth)
        self.layers = eqx.filter_vmap(lambda key: make_layer(key))(jax.random.split(key, depth))
        self.depth, self.remat = depth, remat

    def __len__(self) -> int:
        return self.depth

    def __getitem__(self, index: int) -> Any:
        index = range(self.depth)[index]
        return jax.tree.map(lambda x: x[index] if eqx.is_array(x) else x, self.layers)

    def __call__(
        self,
        x: PyTree,
        state: eqx.nn.State | None = None,
        *,
        key: PRNGKeyArray | None = None,
        **kwargs: Any,
    ) -> Any:
        """Every layer gets `kwargs` and its own key. With a `state`, returns `(output, state)`."""

        def apply(layer: Any, x: PyTree, key: Any, each: Any = None, **kwargs: Any) -> Any:
            if key is not None and takes(layer, "key"):
                kwargs["key"] = key
            return (layer(x, **kwargs), None) if each is None else layer(x, state=each, **kwargs)

        if not isinstance(state, eqx.nn.State):  # None, or eqx.nn.Sequential's placeholder
            x = self.scan(apply, x, key=key, **kwargs)[0]
            return x if state is None else (x, state)
        x, each = self.scan(apply, x, each=state.substate(self.layers), key=key, **kwargs)
        return x, state.update(each)

    def scan(
        self,
        apply: Callable[..., tuple[PyTree, PyTree]],
        x: PyTree,
        *,
        each: PyTree = None,
        key: PRNGKeyArray | None = None,
        **kwargs: Any,
    ) -> tuple[PyTree, PyTree]:
        """Runs `x, out = apply(layer, x, key=key, **kwargs)`; returns `x` and the stacked `out`.

        If `each` is given, such as a stack of caches, `apply` also gets its layer's slice of it.
        """
        arrays, static = eqx.partition(self.layers, eqx.is_array)
        data, settings = eqx.partition(kwargs, eqx.is_array)
        # As raw data, since the pipeline moves them with operations that keys do not support.
        keys = None if key is None else jax.random.key_data(jax.random.split(key, self.depth))
        kind = None if key is None else jax.random.key_impl(key)

        def run(
            x: PyTree, arrays: PyTree, per_layer: PyTree, data: PyTree
        ) -> tuple[PyTree, PyTree]:
            def body(x: PyTree, sliced: PyTree) -> tuple[PyTree, PyTree]:
                arrays, (bits, each) = sliced
                key = None if bits is None else jax.random.wrap_key_data(bits, impl=kind)
                extra = eqx.combine(data, settings) | ({} if each is None else {"each": each})
                y, out = apply(gathered(eqx.combine(arrays, static)), x, key=key, **extra)
                return _like(y, x), out

            return jax.lax.scan(self._saving(body, x), x, (arrays, per_layer))

        if self._mesh_axes and stage_count(self.depth) > 1:
            return pipelined(run, x, arrays, (keys, each), data)
        return run(x, arrays, (keys, each), data)

    def is_stateful(self) -> bool:
        def is_index(x: Any) -> bool:
            return isinstance(x, eqx.nn.StateIndex)

        return any(map(is_index, jax.tree.leaves(self.layers, is_leaf=is_index)))

    @property
    def _mesh_axes(self) -> tuple[str, ...]:
        """Layers with state need the whole batch at once, which a pipeline never has."""
        return () if self.is_stateful() else ("pipeline",)

    def _saving(self, body: Callable[..., Any], x: PyTree) -> Callable[..., Any]:
        if self.remat:
            return jax.checkpoint(body, prevent_cse=False)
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


def _like(y: PyTree, x: PyTree) -> PyTree:
    if (found := jax.tree.map(jnp.shape, y)) != (given := jax.tree.map(jnp.shape, x)):
        raise UsageError(
            f"A Stack's layer must return what the next one takes, but made {found} of {given}. "
            "Change the shape outside the Stack."
        )
    return jax.tree.map(lambda new, old: new.astype(old.dtype), y, x)


def _all_but_constraints(primitive: Any, *_: Any, **__: Any) -> bool:
    return primitive.name != "sharding_constraint"
