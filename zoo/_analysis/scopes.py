"""Naming each layer in a trace, so that the compiled program says where an operation came from."""

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from zoo._inspection import OBSERVES_ONLY
from zoo._sharding.annotations import path_name


def scopes_in(source: str) -> list[str]:
    """The innermost layer of each operation that a compiled one was merged from."""
    found = re.findall(r"<<(.*?)>>", source)
    return [
        path for path in dict.fromkeys(found) if not any(p.startswith(f"{path}.") for p in found)
    ]


def _in_scope(method: Callable[..., Any], path: str) -> Callable[..., Any]:
    @functools.wraps(method)
    def call(*args: Any, **kwargs: Any) -> Any:
        with jax.named_scope(f"<<{path}>>"):
            return method(*args, **kwargs)

    return call


def with_scopes(node: Any, path: str = "") -> Any:
    """Each module that has weights becomes a subclass whose methods run in a scope of its path."""
    children, structure = jax.tree.flatten_with_path(
        node, is_leaf=lambda x: x is not node and isinstance(x, eqx.Module)
    )
    node = jax.tree.unflatten(
        structure,
        [
            with_scopes(child, f"{path}.{path_name(keys)}".lstrip("."))
            if isinstance(child, eqx.Module)
            else child
            for keys, child in children
        ],
    )
    weighted = isinstance(node, eqx.Module) and any(map(eqx.is_array, jax.tree.leaves(node)))
    if not path or not weighted or isinstance(node, eqx.nn.StateIndex):
        return node
    cls: Any = type(node)
    methods = {
        name: _in_scope(method, path)
        for name, method in inspect.getmembers_static(cls, inspect.isfunction)
        if name == "__call__" or not name.startswith("__")
    }
    scoped: Any = object.__new__(type(cls)(cls.__name__, (cls,), {**methods, OBSERVES_ONLY: True}))
    vars(scoped).update(vars(node))
    return scoped
