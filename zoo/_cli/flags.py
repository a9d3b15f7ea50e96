"""Command-line flags from a recipe's Config."""

import ast
import dataclasses
import inspect
import itertools
import textwrap
import types
import typing
from pathlib import Path
from typing import Any, Literal

import click

from zoo._base import UsageError


class _Listed(click.ParamType):
    """Values separated by commas."""

    def __init__(self, item: click.ParamType, container: type):
        self.item, self.container, self.name = item, container, f"{item.name},..."

    def convert(self, value: Any, param: Any, ctx: Any) -> Any:
        parts = filter(None, value.split(",")) if isinstance(value, str) else value
        return self.container(self.item.convert(part, param, ctx) for part in parts)


class _Switch(click.Option):
    """--name, --no-name, or --name with one of some words."""

    def __init__(self, name: str, words: tuple[str, ...], default: Any, help: str | None):
        self.flag, self.words = name.replace("_", "-"), words
        settings: dict[str, Any] = {
            "is_flag": False,
            "flag_value": "true",
            "type": click.UNPROCESSED,
        }
        metavar = f"[{'|'.join(words)}]"
        super().__init__(
            [f"--{self.flag}"], default=default, help=help, metavar=metavar, **settings
        )

    def add_to_parser(self, parser: Any, ctx: click.Context) -> None:
        super().add_to_parser(parser, ctx)
        parser.add_option(self, [f"--no-{self.flag}"], self.name, "store_const", const=False)

    def type_cast_value(self, ctx: click.Context, value: Any) -> Any:
        if isinstance(value, bool) or value == "true":
            return bool(value)
        if value not in self.words:
            choices = " or ".join(self.words)
            raise click.BadParameter(f"{value!r}. Give it alone, or with {choices}.", ctx, self)
        return value


def _choices_beside_true(hint: Any) -> tuple[str, ...]:
    """Of `bool | Literal[...]`."""
    parts = typing.get_args(hint)
    words = (typing.get_args(part) for part in parts if typing.get_origin(part) is Literal)
    return next(words, ()) if bool in parts else ()


def _type_of(hint: Any, name: str) -> click.ParamType:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (typing.Union, types.UnionType):
        return _type_of(next(a for a in arguments if a is not type(None)), name)
    if origin is Literal:
        return click.Choice(arguments)
    if origin in (tuple, list):
        return _Listed(_type_of(arguments[0], name), origin)
    known: dict[type, Any] = {
        int: click.INT,
        float: click.FLOAT,
        str: click.STRING,
        bool: click.BOOL,
    }
    if hint in known or hint is Path:
        return known.get(hint) or click.Path(path_type=Path)
    raise UsageError(
        f"Config.{name} has the type {hint}, which no flag can set. Use int, float, str, bool, "
        "Path, a Literal, tuple[int, ...] or the like, or one of those | None."
    )


def _descriptions(config: type) -> dict[str, str]:
    """The strings written under the fields."""
    found = {}
    for cls in reversed(config.__mro__[:-1]):
        try:
            body = ast.parse(textwrap.dedent(inspect.getsource(cls))).body[0].body  # type: ignore
        except (OSError, TypeError):
            continue
        for field, after in itertools.pairwise(body):
            match field, after:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    found[name] = text
    return found


def options_for(config: type, taken: set[str]) -> list[click.Option]:
    hints, descriptions = typing.get_type_hints(config), _descriptions(config)
    options: list[click.Option] = []
    # A recipe's own flags come before those that it inherits.
    for field in sorted(dataclasses.fields(config), key=lambda field: field.kw_only is True):
        if field.name in taken:
            raise UsageError(
                f"Config.{field.name} clashes with a flag of the command itself. Rename it; "
                'a recipe states its preferred mesh as MESH = "data=2,tensor=2".'
            )
        if choices := _choices_beside_true(hints[field.name]):
            options.append(
                _Switch(field.name, choices, field.default, descriptions.get(field.name))
            )
            continue
        flag, kind = field.name.replace("_", "-"), _type_of(hints[field.name], field.name)
        default = field.default
        if field.default_factory is not dataclasses.MISSING:
            default = field.default_factory()
        if isinstance(default, tuple | list):
            default = ",".join(map(str, default))
        settings: dict[str, Any] = {"default": default, "show_default": True}
        if default is dataclasses.MISSING:
            settings = {"required": True}
        names = [f"--{flag}/--no-{flag}" if kind is click.BOOL else f"--{flag}", field.name]
        options.append(
            click.Option(names, type=kind, help=descriptions.get(field.name), **settings)
        )
    return options
