"""Replacing a model's matrices by integers, and back."""

from collections.abc import Callable
from typing import Any, TypeVar

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import PyTree

from zoo._base import UsageError
from zoo._kernels import Quantized, as_dense, is_quantized, rounded
from zoo._sharding import (
    AXES,
    Split,
    array_shardings,
    arrays_in,
    map_modules,
    parts_of,
    path_name,
    weights_in,
    with_arrays,
)
from zoo.nn._experts import MixtureOfExperts
from zoo.nn._linear import Linear, is_new
from zoo.nn._vocabulary import AbstractVocabulary

T = TypeVar("T")


def check_bits(bits: Any) -> None:
    if bits not in (4, 8):
        raise UsageError(f"bits is {bits!r}. Choose 8 or 4.")


def quantizable(model: PyTree) -> dict[str, Split]:
    """By their paths, the weights to replace, with a split that names each of their dimensions."""
    ranks: dict[str, int] = {}
    left: list[str] = []

    def note(module: Any, path: str) -> Any:
        start = f"{path}." if path else ""
        if isinstance(module, MixtureOfExperts):
            ranks.update({start + name: 3 for name in ("gate", "up", "down")})
            left.append(f"{start}router.")  # a little rounding there picks other experts
        elif isinstance(module, eqx.nn.WeightNorm | eqx.nn.SpectralNorm) or is_new(module):
            left.append(start)
        elif isinstance(module, Linear | AbstractVocabulary | eqx.nn.Linear | eqx.nn.Embedding):
            ranks[f"{start}weight"] = 2
        return module

    map_modules(note, model)
    return {
        leaf.path: Split(
            *[None] * (ranks[leaf.path] - len(leaf.split.axes)),
            *leaf.split.axes,
            unit=leaf.split.unit,
        )
        for leaf in weights_in(model)
        if leaf.path in ranks and not leaf.path.startswith(tuple(left))
        if jnp.issubdtype(leaf.value.dtype, jnp.floating) and all(leaf.shape)
    }


def with_weights(model: T, weights: dict[str, Any]) -> T:
    return jax.tree.map_with_path(lambda keys, x: weights.get(path_name(keys), x), model)


def bits_of(model: PyTree) -> int | None:
    return next((weight.bits for weight in parts_of(model, Quantized).values()), None)


def quantize(model: T, bits: int = 8) -> T:
    """A copy of any model whose linear layers, embeddings and experts hold integers.

    They are split as the weights were. The model computes what `dequantize` of it does. Routers,
    new heads and adapters stay as they are.

    Args:
        model: real, or shapes from `eqx.filter_eval_shape`; with zoo's layers or stock ones.
        bits: 8, or 4, which takes 5 or 6 with its scales.
    """
    check_bits(bits)
    if (present := bits_of(model)) not in (None, bits):
        raise UsageError(
            f"This model already has {present} bits, and rounding twice loses more. Start from the "
            "original weights."
        )
    splits = quantizable(model)
    if not splits and present is None:
        raise UsageError("This model has no linear layer, embedding or experts to quantise.")
    weights = {
        leaf.path: _applied(lambda x, path=leaf.path: rounded(x, splits[path], bits), leaf.value)  # type: ignore[misc]
        for leaf in weights_in(model)
        if leaf.path in splits
    }
    return _placed(with_weights(model, weights), like=model)


def dequantize(model: T) -> T:
    """The model with arrays of floats again, and the structure that it had before `quantize`.

    Args:
        model: from `quantize`. Any other comes back as it is.
    """
    if bits_of(model) is None:
        return model
    dense = jax.tree.map(
        lambda x: _applied(jax.jit(as_dense), x) if is_quantized(x) else x,
        model,
        is_leaf=is_quantized,
    )
    return _placed(dense, like=model)


def _applied(function: Callable[[Any], Any], weight: Any) -> Any:
    is_abstract = any(isinstance(x, jax.ShapeDtypeStruct) for x in jax.tree.leaves(weight))
    return jax.eval_shape(function, weight) if is_abstract else function(weight)


def _placed(model: T, like: T) -> T:
    for x in arrays_in(like):
        is_real = isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer)
        mesh = getattr(x.sharding, "mesh", None) if is_real else None
        if mesh is not None and not mesh.explicit_axes and set(mesh.axis_names) <= set(AXES):
            shardings = array_shardings(model, mesh, warn=True)
            return with_arrays(model, jax.device_put(arrays_in(model), shardings))
    return model
