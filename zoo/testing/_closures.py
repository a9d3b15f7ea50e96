"""Freeing a function from the mesh on which the user has placed what it refers to."""

import functools
import types
from typing import Any

import jax

from zoo._sharding import with_arrays
from zoo.testing._source import is_machinery, is_zoos
from zoo.testing._values import on_host


def unplaced(thing: Any, seen: frozenset[int] = frozenset()) -> Any:
    """A copy whose placed arrays, such as a teacher's weights, are on the host; or else itself."""
    if id(thing) in seen:
        return thing
    seen |= {id(thing)}
    if isinstance(thing, functools.partial):
        parts = [thing.func, thing.args, thing.keywords]
        function, arguments, keywords = new = [unplaced(part, seen) for part in parts]
        return (
            thing if _are_same(new, parts) else functools.partial(function, *arguments, **keywords)
        )
    if isinstance(thing, types.FunctionType):
        return _function(thing, seen)
    try:
        leaves = jax.tree.leaves(thing)
    except (TypeError, ValueError):  # a dictionary whose keys have no order
        return thing
    if not any(isinstance(x, jax.Array) and x.committed for x in leaves):
        return thing
    with jax.set_mesh(None):
        return with_arrays(thing, list(map(jax.numpy.asarray, on_host(thing))))


def _function(function: types.FunctionType, seen: frozenset[int]) -> Any:
    code = function.__code__
    if is_machinery(code.co_filename) or is_zoos(code.co_filename):
        return function
    names = [name for name in _names_in(code) if name in function.__globals__]
    cells = function.__closure__ or ()
    try:
        held = [cell.cell_contents for cell in cells]
    except ValueError:  # a variable that has no value yet
        return function
    old = [function.__defaults__, function.__kwdefaults__, *held]
    old += [function.__globals__[name] for name in names]
    defaults, keywords, *rest = new = [unplaced(x, seen) for x in old]
    if _are_same(new, old):
        return function
    namespace = function.__globals__ | dict(zip(names, rest[len(cells) :], strict=True))
    closure = tuple(map(types.CellType, rest[: len(cells)]))
    copy = types.FunctionType(code, namespace, function.__name__, defaults, closure)
    copy.__kwdefaults__ = keywords
    return functools.update_wrapper(copy, function)


def _names_in(code: types.CodeType) -> set[str]:
    inner = [_names_in(x) for x in code.co_consts if isinstance(x, types.CodeType)]
    return set(code.co_names).union(*inner)


def _are_same(new: list[Any], old: list[Any]) -> bool:
    return all(a is b for a, b in zip(new, old, strict=True))
