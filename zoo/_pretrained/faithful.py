"""Checking that a checkpoint would compute what its model does."""

import dataclasses
import functools
import inspect
import json
from collections.abc import Iterator
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np

from zoo import nn
from zoo._base import UsageError, first_few, inherits, plain_class
from zoo._pretrained.load import skeleton
from zoo._pretrained.table import Entry, entries
from zoo._sharding import (
    arrays_in,
    mesh_of,
    parts_of,
    to_host,
    weights_in,
    with_arrays,
)
from zoo.models import Family, image_side, inputs_of

# On what a trained model computes.
_WITHOUT_EFFECT = (
    "inference",
    "remat",
    "implementation",
    "split_bias",
    "sequence_parallel",
    "dropout",
    "attention_output_dropout",
    "capacity_factor",
    "bias_rate",
    "_depth_without_arrays",
)


def check_faithful(model: Any, table: list[Entry], stored: dict[str, Any], family: Family) -> None:
    """Reads back the config that we are about to write, and compares the model it describes."""

    def shapes(table: list[Entry]) -> set[tuple[str, tuple[int, ...]]]:
        return {(entry.leaf.path, entry.leaf.shape) for entry in table}

    names = {entry.stored.name.removeprefix(family.prefix) for entry in table}
    read = family.read_config(json.loads(json.dumps(stored)), names)
    described = skeleton(family, read)
    if different := shapes(table) ^ shapes(entries(described, family)):
        raise UsageError(
            f"{min(different)[0]} does not fit a {stored['model_type']} checkpoint with this "
            "model's config. Either transformers has no such combination of options, or a layer "
            "was replaced: build the model from a config that describes it."
        )
    built = skeleton(family, model.config)
    if edited := next(_with_other_settings(model, built, (type(read),)), None):
        raise UsageError(
            f"{edited} is not as this model's config says, so the checkpoint would compute "
            "something else. Build the model from a config that describes it, or keep it with "
            "zoo.save_checkpoint."
        )
    # A config or a rotary may be read back in other words. Each family answers for those.
    if lost := next(_with_other_settings(built, described, (type(read), nn.Rotary)), None):
        raise UsageError(
            f"A {stored['model_type']} checkpoint cannot hold this model's {lost}, and would "
            "compute something else. Keep the model with zoo.save_checkpoint."
        )
    if changed := list(_with_other_code(model, described, "")):
        _check_same_outputs(model, built, family, changed)


def _check_same_outputs(model: Any, built: Any, family: Family, changed: list[str]) -> None:
    """Only weights are exported, so code of the user's own must make no difference."""
    own = {leaf.path: leaf.value for leaf in weights_in(model)}
    plain = with_arrays(built, [own[leaf.path] for leaf in weights_in(built)])
    random, config = np.random.default_rng(0), model.config
    length = min(vars(config).get("max_length") or 16, 16)
    inputs = [
        random.integers(0, vocabulary, shape) if vocabulary else random.normal(size=shape)
        for shape, vocabulary in inputs_of(
            family.kind, config, length, image_side(config, 64)
        ).values()
    ]
    call = eqx.filter_jit(lambda model, *inputs: jnp.asarray(model(*inputs), jnp.float32))
    with jax.set_mesh(mesh_of(model)):
        found, expected = (to_host(call(x, *inputs)) for x in (plain, eqx.nn.inference_mode(model)))
    rounding = max(
        8 * float(jnp.finfo(x.dtype).eps) for x in own.values() if eqx.is_inexact_array(x)
    )
    allowed = max(rounding, 1e-4) * np.abs(expected).max()
    if found.shape != expected.shape or not np.abs(found - expected).max() <= allowed:
        raise UsageError(
            f"The code of {first_few(changed)} is not that of a {family.model.__name__}, so the "
            "checkpoint would compute something else than this model. Keep it with "
            "zoo.save_checkpoint, or put the weights into a plain one first."
        )


def _with_other_code(part: Any, described: Any, path: str) -> Iterator[str]:
    """The paths of the modules that override a method of the class that the config describes."""
    methods = inspect.getmembers_static(type(described), inspect.isfunction)
    names = [name for name, _ in methods if name == "__call__" or not name.startswith("__")]
    if not inherits(part, type(described), *names):
        yield path or "the model"
        return
    own = parts_of(vars(part), eqx.Module)
    for name, child in parts_of(vars(described), eqx.Module).items():
        if not isinstance(child, eqx.nn.Dropout):  # which a layer lacks if its rate is 0
            yield from _with_other_code(own.get(name), child, f"{path}.{name}".lstrip("."))


def _with_other_settings(
    part: Any, built: Any, skipped: tuple[type, ...], path: str = ""
) -> Iterator[str]:
    """The paths of the settings, such as activations, that differ and are of no `skipped` class."""
    if plain_class(part) is not plain_class(built) or isinstance(built, eqx.nn.Dropout):
        return
    own = vars(part)
    for name, expected in vars(built).items():
        found = own.get(name)
        if name in _WITHOUT_EFFECT or all(isinstance(x, skipped) for x in (found, expected)):
            continue
        if _setting(found) != _setting(expected):
            yield f"{path}.{name}".lstrip(".")
    children = parts_of(own, eqx.Module)
    for name, child in parts_of(vars(built), eqx.Module).items():
        yield from _with_other_settings(children.get(name), child, skipped, f"{path}.{name}")


def _setting(x: Any) -> Any:
    """What can be compared of a field. A function may be made anew for each model."""
    if isinstance(x, functools.partial):
        return _setting(x.func), [*map(_setting, (*x.args, *x.keywords.values()))]
    if isinstance(x, eqx.Module):
        return None if arrays_in(x) else eqx.Module  # one without weights may have been removed
    if dataclasses.is_dataclass(x) and not isinstance(x, type):
        names = [field.name for field in dataclasses.fields(x) if field.name not in _WITHOUT_EFFECT]
        return type(x), [_setting(getattr(x, name)) for name in names]
    if isinstance(x, tuple):
        return [_setting(each) for each in x]
    if callable(x):
        return getattr(x, "__qualname__", type(x))
    return x if isinstance(x, bool | int | float | str) else None
