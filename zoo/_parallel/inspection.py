"""Asking about a user's functions and layers."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import equinox as eqx


def _parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        return inspect.signature(
            function.__call__ if isinstance(function, eqx.Module) else function  # type: ignore
        ).parameters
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


def is_ours(layer: Any, *methods: str) -> bool:
    """Whether these methods, by default `__call__`, are zoo's: a shortcut may rely on those."""
    found = (getattr(type(layer), name, None) for name in methods or ["__call__"])
    return all(str(getattr(method, "__module__", "")).startswith("zoo.") for method in found)
