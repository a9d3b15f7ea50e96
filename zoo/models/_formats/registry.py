"""The families that have a Hugging Face form: zoo's own, and those that users register."""

import importlib
import pkgutil
from typing import Any

from zoo._base import UsageError
from zoo.models import _decoders, _encoder_decoders, _encoders, _vision
from zoo.models._formats.family import Family

# Each of ours is the FAMILY of a file NAME_format.py, beside its model.
_OURS: list[Family] = [
    importlib.import_module(module.name).FAMILY
    for kind in (_decoders, _encoders, _encoder_decoders, _vision)
    for module in pkgutil.iter_modules(kind.__path__, f"{kind.__name__}.")
    if module.name.endswith("_format")
]
_by_type: dict[str, Family] = {name: family for family in _OURS for name in family.model_types}


def register_family(family: Family, *, replace: bool = False) -> None:
    """Lets `zoo.from_pretrained`, `zoo.save_pretrained` and `zoo.testing` work with a family.

    Args:
        family: the family. It replaces any that you registered for the same `model_types`.
        replace: whether it may also take a model type from one of zoo's own families.
    """
    if not isinstance(family, Family):
        raise UsageError(f"Expected a zoo.models.Family, but got {type(family).__name__}.")
    for name in family.model_types:
        if not replace and _by_type.get(name) in _OURS:
            raise UsageError(
                f"The model type {name!r} belongs to zoo's {_by_type[name].model.__name__}. "
                "Choose another name, or pass replace=True."
            )
    _by_type.update(dict.fromkeys(family.model_types, family))


def families() -> list[Family]:
    return list({id(family): family for family in _by_type.values()}.values())


def text_type_in(model_type: Any) -> str | None:
    """For a model type that wraps a text model, and has no family of its own: the usual one."""
    wrappers = {name: text for family in families() for name, text in family.wrapped_in.items()}
    if not isinstance(model_type, str) or model_type in _by_type:
        return None
    return wrappers.get(model_type)


def family_for(model_type: Any) -> Family:
    if not isinstance(model_type, str) or model_type not in _by_type:
        raise UsageError(
            f"config.json has model_type={model_type!r}, which zoo does not implement. It has "
            f"{', '.join(sorted(_by_type))}; zoo.models.register_family adds your own."
        )
    return _by_type[model_type]


def family_of(model: Any) -> Family | None:
    """That of the model's class, or of the nearest base class that has one."""
    by_class = {family.model: family for family in [*_OURS, *families()]}
    return next((by_class[cls] for cls in type(model).__mro__ if cls in by_class), None)


def family_named(name: str) -> Family | None:
    """By the name of its model's class. zoo's own come first."""
    return next((f for f in [*_OURS, *families()] if f.model.__name__ == name), None)


def is_ours(family: Family) -> bool:
    return family in _OURS
