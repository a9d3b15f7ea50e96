"""Naming each layer in a trace, so that the compiled program says where an operation came from."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import equinox as eqx
import jax

from zoo._base import MethodWrapper, marked
from zoo._sharding import map_modules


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


def with_scopes(model: Any) -> Any:
    """The methods of each module that has weights then run in a scope of its path."""

    def mark(module: eqx.Module, path: str) -> eqx.Module:
        has_weights = any(map(eqx.is_array, jax.tree.leaves(module)))
        if not path or not has_weights or isinstance(module, eqx.nn.StateIndex):
            return module
        return marked(module, scope=_InScope(path))

    return map_modules(mark, model)
