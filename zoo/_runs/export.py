"""Writing a run's model in Hugging Face's format, with what prepares its input."""

import dataclasses
import json
import shutil
from pathlib import Path
from typing import Any

import jax

from zoo._errors import UsageError
from zoo._hub import ADAPTER_CONFIG, Repository
from zoo._pretrained.files import PREPARING_INPUT
from zoo._pretrained.save import save_pretrained
from zoo._pretrained.settings import CONFIG
from zoo._runs.directory import RunDirectory
from zoo._runs.trained import READING, Trained
from zoo._staging import plan_in_force, staged
from zoo._storage import is_occupied, path_of
from zoo.data import Tokenizer
from zoo.data._answers import end_of_answer
from zoo.data._processors import PROCESSOR, write_processor
from zoo.models import ViT
from zoo.models._vision.vit import at_size


def export_run(trained: Trained, directory: str, dtype: str | None, adapter: bool) -> str:
    """Without a `dtype`, a whole model is as precise as its base. Returns what was written."""
    folder, run = path_of(directory), trained.run
    if run is None:
        raise UsageError(f"{trained.source} is not a run directory: it has no run.json.")
    if plan_in_force(folder) is None:  # else an export was killed, and `staged` finishes it
        _check_empty(folder)
    base = run.base()
    if adapter:
        model = _with_origin(trained.unmerged[0], run)
    else:
        model, dtype = trained.model, dtype or (base and base.precision)  # type: ignore[assignment]
        if isinstance(model, ViT) and run.record()["images"] is not None:
            model = at_size(model, trained.images.height)
    lists_stops = not adapter and run.record()["recipe"] == "chat"
    saved = _stopping_at(end_of_answer(trained.tokenizer), model) if lists_stops else model
    with staged(folder, ADAPTER_CONFIG if adapter else CONFIG) as (partial, _):
        _check_empty(folder)
        save_pretrained(saved, partial, dtype=dtype, adapter=adapter)
        _write_input_files(trained, run, model, partial)
    what = "the adapter" if adapter else "the model"
    return what if dtype is None else f"{what}, in {dtype}"


def _check_empty(folder: Path) -> None:
    if is_occupied(folder):
        raise UsageError(f"{folder} is not empty, and nothing is overwritten. Choose another.")


def write_as_checkpoint(trained: Trained, folder: Path) -> None:
    """A run or an adapter as a whole model, in full precision, for another run to start from."""
    if trained.run is not None:
        export_run(trained, str(folder), "float32", adapter=False)
        return
    save_pretrained(trained.model, folder)
    adapter = Repository(trained.source)
    for name in PREPARING_INPUT:
        if file := adapter.or_base(*PREPARING_INPUT).find(name):
            shutil.copyfile(file, folder / name)


def _stopping_at(token: int | None, model: Any) -> Any:
    """A base model may not list the token with which its template, and now it, ends an answer."""
    if token is None or "eos_id" not in vars(model.config):
        return model
    listed = model.config.eos_id
    stops = (listed,) if isinstance(listed, int) else tuple(listed or ())
    if token in stops:
        return model
    copy = jax.tree.map(lambda leaf: leaf, model)
    vars(copy)["config"] = dataclasses.replace(model.config, eos_id=(*stops, token))
    return copy


def _with_origin(model: Any, run: RunDirectory) -> Any:
    """The model with a config that names its run's base."""
    if (base := run.base()) is not None:
        origin = (base.location(run.path), base.revision)
    elif name := run.record()["config"].get("pretrained"):  # all that format 1 says of it
        origin = (name, None)
    else:
        raise UsageError(f"{run.path} was trained from scratch. Leave out --adapter.")
    if "origin" in vars(vars(model).get("config", model)):
        vars(model)["config"] = dataclasses.replace(model.config, origin=origin)
    return model


def _write_input_files(trained: Trained, run: RunDirectory, model: Any, folder: Path) -> None:
    if (run.path / "tokenizer.json").exists():
        (folder / "tokenizer.json").write_bytes(trained.tokenizer.definition.encode())
        settings = _tokenizer_settings(trained.tokenizer, model)
        if trained.texts is not None:
            settings["model_max_length"] = trained.texts.length
            settings[READING] = run.record()["read_special_tokens"]
        (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2))
    if run.record()["images"] is not None:
        settings = write_processor(vars(trained.images))
        (folder / PROCESSOR).write_text(json.dumps(settings, indent=2))


def _tokenizer_settings(tokenizer: Tokenizer, model: Any) -> dict[str, Any]:
    """Some checkpoints leave their special tokens to a class; the model's config has them too."""
    added = json.loads(tokenizer.definition).get("added_tokens") or []
    ids = {f"{kind}_token": getattr(model.config, f"{kind}_id", None) for kind in ("bos", "eos")}
    named = {name: token["content"] for token in added for name in ids if ids[name] == token["id"]}
    settings: dict[str, Any] = named | tokenizer.settings
    if "tokenizer_class" not in settings:
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        if "num_token_types" in vars(model.config):  # which that class gives only if asked
            settings.setdefault(
                "model_input_names", ["input_ids", "token_type_ids", "attention_mask"]
            )
    return settings
