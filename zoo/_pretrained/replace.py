"""Writing a checkpoint into a folder that may hold an earlier one, and anyone's other files."""

import json
import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from zoo._base import (
    ADAPTER_CONFIG,
    INDEX,
    MALFORMED,
    UsageError,
    absolute,
    first_few,
    read_json,
    staged,
    warn,
)
from zoo._pretrained.files import OF_TOWERS, OTHER_INPUT, PREPARING_INPUT
from zoo._pretrained.settings import CONFIG
from zoo.data import EMBEDDING_FILES
from zoo.models import families

# The files that make a checkpoint, by its key file. Replacing it means deleting them.
_PARTS = {
    CONFIG: r"(generation_)?config\.json|model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?",
    ADAPTER_CONFIG: r"(adapter|head|zoo_base)_config\.json|adapter_model\.safetensors",
}
# The rest is never deleted. These would load as the former model.
_OTHER_WEIGHTS = (
    r"(pytorch|tf|flax|rust|adapter)_model(-\d+-of-\d+)?\.(bin|h5|msgpack|ot)(\.index\.json)?"
)


def replace_checkpoint(
    folder: Path,
    write_weights: Callable[[Path], None],
    files: dict[str, Any],
    origin: str | None = None,
) -> None:
    """`files` has the contents of the JSON files by name. `origin` is where the model was read."""
    key, rival = (CONFIG, ADAPTER_CONFIG) if CONFIG in files else (ADAPTER_CONFIG, CONFIG)
    with staged(folder, key) as (partial, plan):
        if (folder / rival).exists():
            raise UsageError(
                f"{folder} holds {'a whole model' if rival == CONFIG else 'an adapter'}, and "
                "readers would mix the two up. Choose another folder."
            )
        there = sorted(path.name for path in folder.iterdir() if path.is_file())
        if (former := _former_settings(folder / key, there)) is not None:
            parts = [name for name in there if re.fullmatch(_PARTS[key], name)]
            unlisted = _shards_not_in_the_index(folder, parts)
            plan.set_aside = [name for name in there if re.fullmatch(_OTHER_WEIGHTS, name)]
            if plan.set_aside:  # they do not load without their config
                plan.set_aside.append(key)
            plan.set_aside += unlisted
            plan.deleted = [name for name in parts if name not in plan.set_aside]
            if origin != str(absolute(folder)) and not _same_input(
                former, files[key], folder, origin
            ):
                plan.set_aside += filter(_prepares_input, there)
        elif strays := [name for name in there if re.fullmatch(_PARTS[key], name)]:
            raise UsageError(
                f"{folder} holds no checkpoint, but has {first_few(strays)}, which readers would "
                "take for a part of one. Nothing is overwritten: move that, or choose another "
                "folder."
            )
        write_weights(partial)
        for name, contents in files.items():
            (partial / name).write_text(json.dumps(contents, indent=2) + "\n")
        for path in partial.glob("*.safetensors"):  # which only their owner could read
            shutil.copymode(partial / key, path)
    if plan.set_aside:
        warn(
            f"Moved the former model's {first_few(plan.set_aside)} to {folder / plan.aside}.",
            stacklevel=1,
        )


def _shards_not_in_the_index(folder: Path, names: list[str]) -> list[str]:
    try:
        listed = set(read_json(folder / INDEX)["weight_map"].values())
    except (OSError, *MALFORMED):
        listed = set()
    return [name for name in names if "-of-" in name and name not in listed]


def _former_settings(path: Path, beside: list[str]) -> dict[str, Any] | None:
    """None unless the file is a checkpoint's: many programs have a config.json."""
    try:
        settings = read_json(path) if path.is_file() else {}
    except UsageError:
        return None
    is_known = any(settings.get("model_type") in family.model_types for family in families())
    has_weights = any(".safetensors" in n or re.fullmatch(_OTHER_WEIGHTS, n) for n in beside)
    is_described = settings.keys() & {"model_type", "peft_type"}
    return settings if is_known or (is_described and has_weights) else None


def _same_input(
    former: Mapping[str, Any], new: Mapping[str, Any], folder: Path, origin: str | None
) -> bool:
    """Whether nothing shows that the folder's tokenizer or processor is wrong for the new model."""
    if origin is not None and Path(origin).is_absolute():
        theirs, own = _vocabulary_in(folder), _vocabulary_in(Path(origin))
        if theirs is not None and own is not None:
            return theirs == own
    pairs = zip(_signs_of_input(former), _signs_of_input(new), strict=True)
    return all(old & now or not old or not now for old, now in pairs)


def _signs_of_input(settings: Mapping[str, Any]) -> list[set[str]]:
    """Models that share a tokenizer or a processor have a value in common in each of these.

    A config may list more end tokens after an export, or another model type of its family.
    """
    kind = settings.get("model_type")
    family = next((each for each in families() if kind in each.model_types), None)
    base = Path(str(settings.get("base_model_name_or_path") or "")).name  # of an adapter
    signs = [kind if family is None else family.model_types, base or None]
    signs += map(settings.get, ("vocab_size", "image_size", "bos_token_id", "eos_token_id"))
    listed = (sign if isinstance(sign, list | tuple) else [sign] for sign in signs)
    return [{str(value) for value in values if value is not None} for values in listed]


def _vocabulary_in(folder: Path) -> Any:
    try:
        return read_json(folder / "tokenizer.json")["model"]["vocab"]
    except (OSError, *MALFORMED):
        return None


def is_of_a_checkpoint(name: str) -> bool:
    return (
        name in (*PREPARING_INPUT, *EMBEDDING_FILES)
        or re.fullmatch(_PARTS[CONFIG], name) is not None
    )


def _prepares_input(name: str) -> bool:
    return name in (*PREPARING_INPUT, *OTHER_INPUT, *OF_TOWERS)
