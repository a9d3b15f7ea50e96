"""Marking the values that enter and leave each module, and the operations that belong to it."""

import dataclasses
import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import equinox as eqx
import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import PyTree

from zoo._base import MethodWrapper, marked
from zoo._sharding import arrays_in, map_modules
from zoo.nn import Stack

_INDEX = "#"  # in a path, in place of a Stack's `layers`
_SCOPE_OR_TURN = re.compile(r"<<([^<>]*):(\d+)>>|<<(\d+)>>")


class Tap(NamedTuple):
    method: str
    side: str  # "input", "output" or "weight"
    place: str  # among the arguments, the results or the weights
    is_derivative: bool = False
    is_backward: bool = False


def tap_of(equation: core.JaxprEqn) -> Tap | None:
    return equation.params["tap"] if equation.primitive is _primitive() else None


def turn_of_loop(index: int) -> str:
    """To put between the name of a loop and the names inside it."""
    return f"/<<{index}>>"


class Watcher:
    """From a model to a copy whose modules tap their values and name their operations."""

    def __init__(self) -> None:
        self._ranks: dict[str, int] = {}  # of each module's first array, as it is stored

    def __call__(self, model: Any) -> Any:
        stacks: list[str] = []

        def note(module: eqx.Module, path: str) -> eqx.Module:
            stacks.extend([f"{path}.layers".lstrip(".")] * isinstance(module, Stack))
            return module

        def mark(module: eqx.Module, path: str) -> eqx.Module:
            if not type(module).__module__.startswith(("equinox._", "equinox.nn._stateful")):
                for stack in stacks:  # the inner ones first
                    if f"{path}.".startswith(f"{stack}."):
                        path = stack.removesuffix("layers") + _INDEX + path[len(stack) :]
                self._ranks.setdefault(path, _rank(module))
                return marked(module, watched=_Tapped(path))
            return module

        map_modules(note, model)
        return map_modules(mark, model)

    def layers_in(self, names: str) -> list[str]:
        """The modules that an operation is in, from the outermost, by its stack of names.

        One whose weights have lost a dimension in a loop is the layer of that turn.
        """
        layers, turn = [], None
        indexed: dict[str, str] = {}
        for path, rank, index in _SCOPE_OR_TURN.findall(names):
            if index:
                turn = index
                continue
            label, known = _with_indices(path, indexed)
            is_sliced = self._ranks.get(path, 0) - int(rank) > known
            if turn and (is_sliced or label.endswith(_INDEX)):
                stack = label.removesuffix(_INDEX).rstrip(".") or "layers"
                label, turn = f"{stack}.{turn}", None
                indexed[path] = label
            layers.append(label.replace(_INDEX, "layers"))
        return layers


def _with_indices(path: str, indexed: Mapping[str, str]) -> tuple[str, int]:
    """The path with the indices of the layers that it is in, and their number."""
    outer = sorted((p for p in indexed if f"{path}.".startswith(f"{p}.")), key=len)
    return (indexed[outer[-1]] + path[len(outer[-1]) :] if outer else path), len(outer)


def _rank(module: eqx.Module) -> int:
    return next((len(x.shape) for x in arrays_in(module)), 0)


@dataclasses.dataclass(frozen=True)
class _Tapped(MethodWrapper):
    path: str

    def wrap(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(module: Any, *args: Any, **kwargs: Any) -> Any:
            with jax.named_scope(f"<<{self.path}:{_rank(module)}>>"):
                # Inside a shard_map, a device's values are not one device's even when right.
                is_manual = bool(jax.sharding.get_abstract_mesh().manual_axes)
                if is_manual or (name.startswith("_") and name != "__call__"):
                    return method(module, *args, **kwargs)
                module = jax.tree.map_with_path(functools.partial(_tap, name, "weight"), module)
                args, kwargs = _tap_all(name, "input", (args, kwargs))
                result = method(module, *args, **kwargs)
                if type(result) is tuple:  # an output keeps its place, with or without a cache
                    return _tap_all(name, "output", result)
                return _tap_all(name, "output", (result,))[0]

        return call


def _tap_all(method: str, side: str, tree: PyTree) -> PyTree:
    def is_opaque(x: Any) -> bool:
        return isinstance(x, eqx.Module | eqx.nn.State)

    return jax.tree.map_with_path(functools.partial(_tap, method, side), tree, is_leaf=is_opaque)


def _tap(method: str, side: str, keys: Any, x: Any) -> Any:
    if not isinstance(x, jax.core.Tracer) or not eqx.is_inexact_array(x):
        return x
    return _primitive().bind(
        x, tap=Tap(method, side, jax.tree_util.keystr(keys, simple=True, separator="."))
    )


@functools.cache
def _primitive() -> core.Primitive:
    """The identity. Its derivative is a tap too, so the backward pass has them in reverse."""
    primitive = core.Primitive("zoo_tap")

    def differentiate(primals: Any, tangents: Any, *, tap: Tap) -> Any:
        derivative = primitive.bind(*tangents, tap=tap._replace(is_derivative=True))
        return primitive.bind(*primals, tap=tap), derivative

    def transpose(cotangent: Any, _: Any, *, tap: Tap) -> list[Any]:
        if type(cotangent) is ad.Zero:
            return [cotangent]
        return [primitive.bind(cotangent, tap=tap._replace(is_backward=not tap.is_backward))]

    def batch(operands: Any, dims: Any, *, tap: Tap) -> tuple[Any, int]:
        return primitive.bind(jnp.moveaxis(operands[0], dims[0], 0), tap=tap), 0

    primitive.def_impl(lambda x, *, tap: x)
    primitive.def_abstract_eval(lambda aval, *, tap: aval)
    mlir.register_lowering(primitive, lambda _, x, *, tap: [x])
    ad.primitive_jvps[primitive] = differentiate
    ad.primitive_transposes[primitive] = transpose
    batching.primitive_batchers[primitive] = batch
    return primitive
