"""Gives each class in the reference all of its arguments, inherited or made from fields."""

import inspect
import pkgutil
from collections.abc import Iterator
from typing import Any

import griffe


def classes_in(module: griffe.Module) -> Iterator[griffe.Class]:
    for member in module.members.values():
        if isinstance(member, griffe.Module):
            yield from classes_in(member)
        elif isinstance(member, griffe.Class):
            yield member


def described_arguments(cls: griffe.Class) -> dict[str, str]:
    if cls.docstring is None:
        return {}
    sections = cls.docstring.parse("google", warnings=False)
    return {
        argument.name: argument.description
        for section in sections
        if isinstance(section, griffe.DocstringSectionParameters)
        for argument in section.value
    }


def default_of(parameter: inspect.Parameter, cls: griffe.Class) -> str | None:
    if parameter.default is parameter.empty:
        return None
    shown = repr(parameter.default)
    if shown.startswith("<"):  # a factory or a function, of which the source says more
        return str(cls.all_members[parameter.name].value)
    return shown


class InheritedArguments(griffe.Extension):
    def on_package(self, *, pkg: griffe.Module, **kwargs: Any) -> None:
        for cls in classes_in(pkg):
            if cls.docstring is not None:
                self.add_constructor(cls)
                self.list_arguments(cls)

    def add_constructor(self, cls: griffe.Class) -> None:
        """From the real signature: the source shows none for a dataclass or an eqx.Module."""
        if isinstance(cls.members.get("__init__"), griffe.Attribute):  # it names its base's
            cls.del_member("__init__")
        is_dataclass = any(d.callable_path == "dataclasses.dataclass" for d in cls.decorators)
        if not any(described_arguments(base) for base in [cls, *cls.mro()]):
            # A result, which users do not build. As a dataclass, it would show its inner fields.
            cls.decorators = []
            return
        if "__init__" in (cls.members if is_dataclass else cls.all_members):
            return
        parameters = [
            griffe.Parameter(
                p.name,
                annotation=cls.all_members[p.name].annotation,
                kind=griffe.ParameterKind[p.kind.name.lower()],
                default=default_of(p, cls),
            )
            for p in inspect.signature(pkgutil.resolve_name(cls.path)).parameters.values()
        ]
        constructor = griffe.Function("__init__", parameters=griffe.Parameters(*parameters))
        cls.set_member("__init__", constructor)

    def list_arguments(self, cls: griffe.Class) -> None:
        described: dict[str, str] = {}
        for base in reversed([cls, *cls.mro()]):
            described |= described_arguments(base)
        arguments = [
            griffe.DocstringParameter(
                p.name, description=described[p.name], annotation=p.annotation, value=p.default
            )
            for p in cls.parameters
            if p.name in described
        ]
        if len(arguments) > len(described_arguments(cls)):
            sections = cls.docstring.parse("google", warnings=False)
            kept = [s for s in sections if not isinstance(s, griffe.DocstringSectionParameters)]
            cls.docstring.parsed = [
                kept[0],
                griffe.DocstringSectionParameters(arguments),
                *kept[1:],
            ]
