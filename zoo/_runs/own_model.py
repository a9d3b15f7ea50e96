"""Building a run's model with the run's recipe, where run.json cannot describe it."""

import contextlib
import dataclasses
import functools
import sys
import typing
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

from jax.sharding import Mesh

from zoo._analysis import abstract_state
from zoo._base import UsageError, read_text, readable
from zoo._runs.directory import RunDirectory
from zoo._runs.recipe import (
    abstract_model,
    build_recipe,
    checked_recipe,
    is_shipped,
    load_recipe,
    trainer_for,
)
from zoo._runs.stand_in import stand_in_for_base
from zoo._runs.trust import is_own
from zoo.data import reading_of_format


def own_shapes(run: RunDirectory, mesh: Mesh, trust_code: bool) -> Any:
    """The model as shapes; as a TrainState if the model alone is not enough."""
    record, file = run.record(), run.path / "recipe.py"
    if file.is_file():
        load = _own_recipe(file, record, trust_code)
    elif is_shipped(record["recipe"]):
        load = functools.partial(load_recipe, record["recipe"])
    else:
        raise UsageError(f"{run.path} neither describes its model nor has a recipe.py to build it.")
    stand_in, base = stand_in_for_base(run), run.base()
    folder = Path(record["working_directory"] or ".")
    with contextlib.chdir(folder if folder.is_dir() else "."):
        module, settings = load(), dict(record["config"])
        if stand_in is not None and "pretrained" in settings:
            settings["pretrained"] = stand_in
        with reading_of_format(record["format"]):
            recipe = build_recipe(module, run.as_it_began(_config_from(module.Config, settings)))
        if base is not None:
            recipe = dataclasses.replace(recipe, pretrained=stand_in or base.location(run.path))
        model, model_state = abstract_model(recipe)
    if model_state is None and not record.get("averaged"):
        return model
    return abstract_state(trainer_for(recipe, mesh, model)._step, model, model_state)


def _own_recipe(file: Path, record: dict[str, Any], trust_code: bool) -> Callable[[], ModuleType]:
    """What runs the file, if that may be done."""
    source = read_text(file)
    if not trust_code and not is_own(source, record):
        raise UsageError(
            f"The model of {file.parent} is built by running {file}, and zoo cannot tell that you "
            "trained this run yourself. That file can do anything that you can: read it, and if "
            "you trust it, add --trust-code"
        )
    local = readable(file)
    if trust_code:  # the run's other files are not covered by the mark of one's own
        sys.path.insert(0, str(local.parent))
    sys.path.append(str(Path(record["recipe"]).parent))  # for the modules beside the original

    def load() -> ModuleType:
        try:
            return _run_source(source, local)
        except ImportError as error:
            raise UsageError(
                f"{file} builds the model, but: {error}. Put what it imports beside "
                f"{record['recipe']}; or into the run directory, and add --trust-code"
            ) from error

    return load


def _run_source(source: str, file: Path) -> ModuleType:
    """The very text that was checked. An import might take a __pycache__ beside it instead."""
    module = sys.modules["zoo_recipe_of_a_run"] = ModuleType("zoo_recipe_of_a_run")
    module.__file__ = str(file)
    exec(compile(source, file, "exec"), vars(module))
    return checked_recipe(module, str(file))


def _config_from(cls: type, settings: dict[str, Any]) -> Any:
    """JSON has neither tuples nor paths."""
    hints = typing.get_type_hints(cls)
    if unknown := settings.keys() - hints.keys():
        raise UsageError(f"The run's config has {min(unknown)}, which its recipe.py lacks.")
    for name, value in settings.items():
        kinds = {typing.get_origin(h) or h for h in (hints[name], *typing.get_args(hints[name]))}
        restored = next((kind for kind in (tuple, Path) if kind in kinds), None)
        if value is not None and restored is not None:
            settings[name] = restored(value)
    return cls(**settings)
