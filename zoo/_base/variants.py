"""Marking one module, by giving it a subclass of its class.

A module's class is part of the tree's structure. So a mark survives `jax.tree.map`, and gradients
and optimizer states carry it too. Modules with equal marks have one class, in whatever order they
got them, and one with none has its own.
"""

import functools
import inspect
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

T = TypeVar("T")
Marks = tuple[tuple[str, Hashable], ...]

_PLAIN, _MARKS = "_zoo_plain", "_zoo_marks"


class MethodWrapper:
    """A mark that puts something around a module's methods. A subclass must be hashable."""

    def wrap(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        raise NotImplementedError


def is_variant(cls: type) -> bool:
    return _PLAIN in vars(cls)


def plain_class(module: Any) -> type:
    """`type(module)`, but for any marks."""
    return vars(type(module)).get(_PLAIN, type(module))


def mark_of(module: Any, name: str, default: Any = None) -> Any:
    return vars(type(module)).get(_MARKS, {}).get(name, default)


def marked(module: T, **marks: Hashable) -> T:
    """A copy with these marks beside those that it has. None removes one."""
    merged = vars(type(module)).get(_MARKS, {}) | marks
    kept = tuple(sorted((name, mark) for name, mark in merged.items() if mark is not None))
    return _instance(plain_class(module), kept, vars(module))


def with_fields(module: T, **fields: Any) -> T:
    """A copy with other fields, even static ones, which `eqx.tree_at` cannot replace."""
    copy = marked(module)
    vars(copy).update(fields)
    return copy


def _instance(plain: type, marks: Marks, fields: dict[str, Any]) -> Any:
    module: Any = object.__new__(_variant(plain, marks) if marks else plain)
    vars(module).update(fields)
    return module


@functools.cache
def _variant(plain: type, marks: Marks) -> type:
    namespace: dict[str, Any] = {
        "__module__": plain.__module__,
        "__qualname__": plain.__qualname__,
        "__doc__": plain.__doc__,
        "__reduce__": lambda self: (_instance, (plain, marks, vars(self))),
        _PLAIN: plain,
        _MARKS: dict(marks),
    }
    for wrapper in (mark for _, mark in marks if isinstance(mark, MethodWrapper)):
        for name, method in inspect.getmembers_static(plain, inspect.isfunction):
            if name == "__call__" or not name.startswith("__"):
                namespace[name] = wrapper.wrap(name, namespace.get(name, method))
    metaclass: Any = type(plain)
    return metaclass(plain.__name__, (plain,), namespace)
