"""Naming each layer in a trace, so that the compiled program says where an operation came from."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from zoo._base import MethodWrapper, marked
from zoo._sharding import path_name


def scopes_in(source: str) -> list[str]:
    """The innermost layer of each operation that a compiled one was merged from."""
    found = re.findall(r"<<(.*?)>>", source)
    return [
        path for path in dict.fromkeys(found) if not any(p.startswith(f"{path}.") for p in found)
    ]


@dataclasses.dataclass(frozen=True)
class _InScope(MethodWrapper):
    path: str

    def wrap(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def call(*args: Any, **kwargs: Any) -> Any:
            with jax.named_scope(f"<<{self.path}>>"):
                return method(*args, **kwargs)

        return call


def with_scopes(node: Any, path: str = "") -> Any:
    """The methods of each module that has weights then run in a scope of its path."""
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
    return marked(node, scope=_InScope(path))
