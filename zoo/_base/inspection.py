"""Asking about a user's functions and layers."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx

from zoo._base.variants import is_variant


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    if isinstance(function, eqx.Module):  # which a module's bound method is, too
        function = getattr(function, "__func__", None) or type(function).__call__
    try:
        return inspect.signature(function).parameters
    except (TypeError, ValueError):
        return {"kwargs": inspect.Parameter("kwargs", inspect.Parameter.VAR_KEYWORD)}


def takes(function: Callable[..., Any], keyword: str) -> bool:
    """Whether `function` accepts an argument of this name."""
    parameters = _parameters(function)
    return keyword in parameters or any(p.kind is p.VAR_KEYWORD for p in parameters.values())


def needs(function: Callable[..., Any], keyword: str) -> bool:
    """Whether `function` has an argument of this name, with no default."""
    parameter = _parameters(function).get(keyword)
    return parameter is not None and parameter.default is parameter.empty


def position_of(function: Callable[..., Any], name: str) -> int | None:
    """Where a caller may give the argument of this name by position."""
    parameters = _parameters(function).values()
    names = [p.name for p in parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    if isinstance(function, eqx.Module):
        names = names[1:]  # self
    return names.index(name) if name in names else None


def defining_class(cls: type, name: str) -> type | None:
    """The class from which `cls` has an attribute. One that only carries marks does not count."""
    for base in cls.__mro__:
        if name in vars(base) and not is_variant(base):
            return base
    return None


def declares(part: Any, name: str, *, instead_of: str = "__call__") -> bool:
    """Whether the attribute `name` of a part speaks for its method `instead_of`.

    A subclass that overrides the method, and not the attribute, has outdated the attribute.
    """
    order = type(part).__mro__
    declarer, definer = defining_class(type(part), name), defining_class(type(part), instead_of)
    if declarer is None:
        return False
    return definer is None or order.index(declarer) <= order.index(definer)


def inherits(part: Any, cls: type, *methods: str) -> bool:
    """Whether a part is a `cls` that overrides none of these methods."""
    return isinstance(part, cls) and all(
        defining_class(type(part), name) is defining_class(cls, name) for name in methods
    )
