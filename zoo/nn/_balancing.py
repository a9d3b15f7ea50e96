"""Moving each expert's selection bias against its load, as DeepSeek-V3 does.

A layer reports its loads as the bias's gradient. So they come out of any scan, pipeline or loss,
and are summed over the batch on any mesh.
"""

from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from zoo._base import marked
from zoo._sharding import arrays_in, map_modules, parts_of
from zoo.nn._experts import COUNTING, MixtureOfExperts

ByPath = dict[str, Float[Array, "*layers experts"]]
_TIE = 1e-5  # of the mean load. Under accumulation, loads are rounded


def balancing_biases(model: PyTree, trained: PyTree) -> ByPath:
    """Those that move: of layers in training mode whose router is among the `trained` weights."""
    trained_layers = parts_of(trained, MixtureOfExperts)
    return {
        path: layer.selection_bias
        for path, layer in parts_of(model, MixtureOfExperts).items()
        if layer.selection_bias is not None
        and layer.routing.bias_rate
        and not layer.inference
        and arrays_in(trained_layers[path].router)
    }


def counting_loads(model: PyTree, biases: ByPath) -> PyTree:
    """The model with these biases, whose gradients are then their experts' loads."""

    def change(layer: Any, path: str) -> Any:
        if path not in biases:
            return layer
        return marked(_with_bias(layer, biases[path]), **{COUNTING: True})

    return map_modules(change, model) if biases else model


def rebalanced(model: PyTree, loads: ByPath) -> PyTree:
    def change(layer: Any, path: str) -> Any:
        if path not in loads:
            return layer
        mean = loads[path].mean(-1, keepdims=True)
        lack = mean - loads[path]
        direction = jnp.where(jnp.abs(lack) > _TIE * mean, jnp.sign(lack), 0)
        step = (layer.routing.bias_rate * direction).astype(layer.selection_bias.dtype)
        return _with_bias(layer, layer.selection_bias + step)

    return map_modules(change, model) if loads else model


def _with_bias(layer: MixtureOfExperts, bias: jax.Array) -> MixtureOfExperts:
    return eqx.tree_at(lambda layer: layer.selection_bias, layer, bias)
