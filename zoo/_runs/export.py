"""Writing a model in Hugging Face's format, with what prepares its input."""

import dataclasses
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from zoo._base import (
    ADAPTER_CONFIG,
    Repository,
    UsageError,
    is_occupied,
    path_of,
    plan_in_force,
    staged,
    with_fields,
)
from zoo._checkpoint import base_named_by
from zoo._kernels import is_half
from zoo._pretrained import CONFIG, OF_TOWERS, OTHER_INPUT, PREPARING_INPUT, save_pretrained
from zoo._runs.directory import RunDirectory
from zoo._runs.trained import Trained
from zoo.data import EMBEDDING_FILES
from zoo.models import Extras, Layout


def export_run(
    trained: Trained, directory: str, dtype: str | None, adapter: bool, text_only: bool = False
) -> str:
    """Without a `dtype`, nothing is rounded. Returns what was written, and what that cost."""
    folder, run = path_of(directory), trained.run
    if plan_in_force(folder) is None:  # else an export was killed, and `staged` finishes it
        _check_empty(folder)
    if adapter:
        model = saved = (
            trained.unmerged[0] if run is None else _with_origin(trained.unmerged[0], run)
        )
    else:
        model = trained.model
        saved = model if run is None else trained.task.for_export(model)
        if run is not None and _layout_of(saved).carried is not None:
            saved = _with_origin(saved, run)
    with staged(folder, ADAPTER_CONFIG if adapter else CONFIG) as (partial, _):
        _check_empty(folder)
        save_pretrained(saved, partial, dtype=dtype, adapter=adapter, text_only=text_only)
        if _layout_of(saved).wrapper is not None and not text_only:
            _copy(OF_TOWERS, Repository(*saved.config.origin), partial)
        if run is None:
            source = Repository(trained.source).or_base(*PREPARING_INPUT)
            _copy((*PREPARING_INPUT, *OTHER_INPUT, *EMBEDDING_FILES), source, partial)
        for name, text in ({} if run is None else trained.task.export_files(model)).items():
            (partial / name).parent.mkdir(exist_ok=True)
            (partial / name).write_bytes(text.encode())
    what = "the adapter" if adapter else "the model"
    if dtype is None:
        return what
    cost = trained.cost_of_rounding(model, dtype) if is_half(dtype) and not adapter else None
    return f"{what}, in {dtype}" + ("" if cost is None else f"\n{cost}")


def _check_empty(folder: Path) -> None:
    if is_occupied(folder):
        raise UsageError(f"{folder} is not empty, and nothing is overwritten. Choose another.")


def _layout_of(model: Any) -> Layout:
    return Extras.of(getattr(model, "config", model)).layout


def _copy(names: Sequence[str], source: Repository, folder: Path) -> None:
    for name in names:
        if file := source.find(name):
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(file, folder / name)


def _with_origin(model: Any, run: RunDirectory) -> Any:
    """The model with a config that names its run's base."""
    if (base := run.base()) is not None:
        origin = (base.location(run.path), base.revision)
    elif name := base_named_by(run.record()):
        origin = (name, None)
    else:
        raise UsageError(f"{run.path} was trained from scratch. Leave out --adapter.")
    if "origin" not in vars(getattr(model, "config", model)):
        return model
    return with_fields(model, config=dataclasses.replace(model.config, origin=origin))
