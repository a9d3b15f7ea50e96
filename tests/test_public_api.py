"""Public names and signatures are kept for good. To record an addition: UPDATE_API=1 pytest."""

import dataclasses
import importlib
import inspect
import os
import pkgutil
import re
from pathlib import Path

import zoo

MODULES = [
    "zoo",
    "zoo.nn",
    "zoo.models",
    "zoo.losses",
    "zoo.lora",
    "zoo.data",
    "zoo.testing",
    "zoo.testing.strategies",
]
SNAPSHOT = Path(__file__).with_name("public_api.txt")
RELEASED = Path(__file__).parent / "fixtures/released_api.txt"


class Bare(str):
    __repr__ = str.__str__


def signature(function):
    def plain(p):
        named = callable(p.default) and hasattr(p.default, "__name__") and p.default is not p.empty
        return p.replace(
            annotation=p.empty, default=Bare(p.default.__name__) if named else p.default
        )

    return inspect.Signature([plain(p) for p in inspect.signature(function).parameters.values()])


def describe(name, thing):
    if not callable(thing) or not is_constructed_by_users(thing):
        yield name
        return
    yield f"{name}{signature(thing)}"
    if inspect.isclass(thing):
        if dataclasses.is_dataclass(thing):
            fields = [f.name for f in dataclasses.fields(thing) if not f.name.startswith("_")]
            yield f"{name}: {', '.join(fields)}"
        for attribute, method in inspect.getmembers(thing, inspect.isfunction):
            if attribute == "__call__" or not attribute.startswith("_"):
                yield f"{name}.{attribute}{signature(method)}"


def documented(module):
    """Each public callable, and each of its methods that has a docstring, with a title."""
    for name in sorted(module.__all__, key=str.lower):
        if not callable(thing := getattr(module, name)):
            continue
        yield name, thing
        for attribute, method in (
            inspect.getmembers(thing, callable) if inspect.isclass(thing) else []
        ):
            public = attribute == "__call__" or attribute[0] != "_"
            own = (getattr(method, "__module__", None) or "").startswith("zoo")
            if public and own and method.__doc__ and first_shown(module, method) == name:
                yield f"{name}.{attribute}", method


def first_shown(module, method):
    """The public class under which a method appears: its own, or else its first heir."""
    owner = method.__qualname__.partition(".")[0]
    heirs = [
        name
        for name in sorted(module.__all__, key=str.lower)
        if owner in [base.__name__ for base in getattr(getattr(module, name), "__mro__", ())]
    ]
    return owner if owner in heirs else next(iter(heirs), None)


def is_constructed_by_users(thing):
    made_by_zoo = (zoo.StepReport, zoo.testing.strategies.Case)
    if not inspect.isclass(thing):
        return True
    return not issubclass(thing, Exception) and thing not in (*made_by_zoo, zoo.nn.HasAuxiliaryLoss)


def test_every_argument_is_documented():
    missing = []
    for module in map(importlib.import_module, MODULES):
        for title, item in documented(module):
            bases = item.__mro__ if inspect.isclass(item) else [item]
            text = "".join(base.__doc__ or "" for base in bases)
            names = inspect.signature(item).parameters if is_constructed_by_users(item) else []
            missing += [
                f"{title}: {name}"
                for name in names
                if name != "self" and not re.search(rf"^ +{name}: |`{name}`", text, re.M)
            ]
    assert missing == []


def test_public_api():
    lines = [
        line
        for module in map(importlib.import_module, MODULES)
        for name in sorted(module.__all__)
        for line in describe(f"{module.__name__}.{name}", getattr(module, name))
    ]
    if os.environ.get("UPDATE_API"):
        SNAPSHOT.write_text("\n".join(lines) + "\n")
    assert lines == SNAPSHOT.read_text().splitlines()


def test_released_signatures_still_hold():
    """A released parameter keeps its name, its default and, unless it is a keyword, its place."""
    released = [line for line in RELEASED.read_text().splitlines() if "(" in line]
    for line in released:
        name, _, listed = line.partition("(")
        if name == "zoo.generate":  # None gives those values, unless a checkpoint has its own
            listed = listed.replace("tokens=32", "tokens=None").replace("ture=0.0", "ture=None")
        found = ", " + str(signature(pkgutil.resolve_name(name)))[1:-1] + ","
        positional, _, keywords = listed[:-1].partition("*")
        # One that had no default may gain one.
        pattern = ", ".join(re.escape(x) + "(=[^,]+)?" for x in positional.rstrip(", ").split(", "))
        assert re.match(f", {pattern}", found), name
        for keyword in re.split(r", (?=[*\w]+(?:=|,|$))", keywords)[1:]:
            assert f", {keyword}," in found, name
