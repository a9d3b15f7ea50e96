"""Public names and signatures are kept for good. To record an addition: UPDATE_API=1 pytest."""

import dataclasses
import importlib
import inspect
import os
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
    if not callable(thing) or (inspect.isclass(thing) and issubclass(thing, Warning)):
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


def reference():
    """Each name's signature and docstring, as a page of the manual."""
    yield "# API reference\n\nThis page is written from the docstrings by `UPDATE_API=1 make test`."
    for module in map(importlib.import_module, MODULES):
        yield f"## `{module.__name__}`"
        for name in sorted(module.__all__, key=str.lower):
            if not callable(thing := getattr(module, name)):
                continue
            members = inspect.getmembers(thing, callable) if inspect.isclass(thing) else []
            own = [
                (f"{name}.{attribute}", method)
                for attribute, method in members
                if (attribute == "__call__" or attribute[0] != "_")
                and getattr(method, "__module__", "").startswith("zoo")
                and method.__doc__
            ]
            for title, item in [(name, thing), *own]:
                call = "" if item is zoo.ShardingWarning else signature(item)
                text = re.sub(r"^    (?=\w.*?: )", "- ", inspect.getdoc(item), flags=re.M)
                yield f"**`{title}`**`{call}`".replace("**``", "**") + f"\n\n{text}"


def test_the_reference_is_current():
    page, text = SNAPSHOT.parents[1] / "docs/api.md", "\n\n".join(reference()) + "\n"
    if os.environ.get("UPDATE_API"):
        page.write_text(text)
    assert page.read_text() == text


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
