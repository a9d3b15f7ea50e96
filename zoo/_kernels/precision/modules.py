"""The types that a model's parts compute in.

A part that is zoo's throughout, be it a `Linear` or a whole Llama, sums in float32 wherever that
matters. So it can round its weights before they are gathered, and hold its activations in half
precision. It does so when it is called, and returns float32: no other code sees half precision.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree

from zoo._base import MethodWrapper, inherits, mark_of, marked, plain_class
from zoo._kernels.precision.products import is_half
from zoo._sharding import ROUNDS, gathered, map_modules, matching, walk, weights_in, with_arrays

_OUR_PACKAGES = ("zoo.nn.", "zoo.models.", "zoo.lora.")
_WITHOUT_ARITHMETIC = (eqx.nn.Dropout, eqx.nn.Identity, eqx.nn.StateIndex)
_NEEDING_ONE_TYPE = (eqx.nn.Conv, eqx.nn.ConvTranspose, eqx.nn.BatchNorm)


def _is_float(x: Any) -> bool:
    return eqx.is_array(x) and jnp.issubdtype(x.dtype, jnp.floating)


def _in_float32(tree: PyTree) -> PyTree:
    return jax.tree.map(
        lambda x: x.astype(jnp.float32) if _is_float(x) and is_half(x.dtype) else x, tree
    )


def kept_wide(model: PyTree, dtype: Any) -> set[str]:
    """The paths of the weights that a class says must not be held in `dtype`."""
    found: set[str] = set()

    def note(module: Any, path: str) -> Any:
        for pattern in getattr(module, "_too_narrow", {}).get(jnp.dtype(dtype).name, ()):
            own = [leaf.path for leaf in weights_in(module)]
            found.update(f"{path}.{x}".lstrip(".") for x in matching(pattern, own, needed=False))
        return module

    map_modules(note, model)
    return found


def cast_weights(model: PyTree, dtype: Any, but: Callable[[str], bool] = lambda _: False) -> PyTree:
    """Casts floating-point weights, but not stored statistics, nor those that need their range."""
    wide = kept_wide(model, dtype)
    leaves = [
        leaf.value.astype(dtype)
        if _is_float(leaf.value) and not (leaf.is_state or leaf.path in wide or but(leaf.path))
        else leaf.value
        for leaf in walk(model)
    ]
    return jax.tree.unflatten(jax.tree.structure(model), leaves)


def in_precision(model: PyTree, dtype: Any) -> PyTree:
    """A model for `with_rounded_products`. With more than half precision, its weights are cast."""
    if not is_half(dtype):
        return cast_weights(model, dtype)

    def mark(module: Any, _: str) -> Any:
        modules = _modules_in(module)
        multiplies = any(getattr(each, "_multiplies", False) for each in modules)
        if multiplies and all(_is_ours(plain_class(each)) for each in modules):
            return marked(module, **{ROUNDS: _Rounding(jnp.dtype(dtype).name)})
        return module

    return taking_any_type(map_modules(mark, model))


def as_computed(model: Any) -> Any:
    """For zoo's own code that takes a model apart: it then has the weights that its call has."""
    if (rounding := mark_of(model, ROUNDS)) is None:
        return model
    norms = []

    def unmark(module: Any, path: str) -> Any:
        if getattr(module, "_is_elementwise", False):
            norms.append(f"{path}.")
        return marked(module, **{ROUNDS: None})

    plain = map_modules(unmark, model)
    return cast_weights(plain, rounding.dtype, but=lambda path: path.startswith(tuple(norms)))


@dataclasses.dataclass(frozen=True)
class _Rounding(MethodWrapper):
    dtype: str

    def wrap(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(module: Any, *inputs: Any, **options: Any) -> Any:
            # Cast at each use, a weight that a loop applies again and again has a float32 gradient.
            result = method(gathered(as_computed(module)), *inputs, **options)
            if name in ("init_cache", "cache_for"):
                return result
            if options.get("cache") is not None:
                return _in_float32(result[0]), result[1]
            return _in_float32(result)

        return call


def _modules_in(tree: PyTree) -> list[Any]:
    found: list[Any] = []
    map_modules(lambda module, _: found.append(module) or module, tree)  # type: ignore[func-returns-value]
    return found


@functools.cache
def _is_ours(cls: type) -> bool:
    """Whether all its code is. A subclass that only sets the fields adds none."""
    if cls in _WITHOUT_ARITHMETIC:
        return True
    ours = [base for base in cls.__mro__ if base.__module__.startswith(_OUR_PACKAGES)]
    if not ours:
        return False
    others = [base for base in cls.__mro__ if not any(issubclass(x, base) for x in ours)]
    return not any(
        name == "__call__" or not name.startswith("__")
        for base in others
        for name, member in vars(base).items()
        if inspect.isfunction(member) or isinstance(member, property)
    )


@dataclasses.dataclass(frozen=True)
class _OneType(MethodWrapper):
    def wrap(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(layer: Any, x: Array, *more: Any, **options: Any) -> Any:
            weights = [leaf.value for leaf in weights_in(layer)]
            is_norm = isinstance(layer, eqx.nn.BatchNorm)  # whose statistics are in float32
            if not is_norm and all(weight.dtype == x.dtype for weight in weights):
                return method(layer, x, *more, **options)
            wide = with_arrays(layer, _in_float32(weights))
            return method(wide, _in_float32(x), *more, **options)

        return call if name == "__call__" else method


def taking_any_type(model: PyTree) -> PyTree:
    """Most layers promote their input or their weights. These stock ones would raise instead."""

    def is_strict(node: Any) -> bool:
        return any(inherits(node, cls, "__call__") for cls in _NEEDING_ONE_TYPE)

    return jax.tree.map(
        lambda node: marked(node, one_type=_OneType()) if is_strict(node) else node,
        model,
        is_leaf=is_strict,
    )
