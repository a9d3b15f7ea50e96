"""Public names and signatures are kept for good. To record an addition: UPDATE_API=1 pytest."""

import dataclasses
import importlib
import inspect
import os
from pathlib import Path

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


def signature(function):
    def plain(p):
        named = callable(p.default) and hasattr(p.default, "__name__") and p.default is not p.empty
        return p.replace(annotation=p.empty, default=p.default.__name__ if named else p.default)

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
