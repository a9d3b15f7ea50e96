"""The families that have a Hugging Face form."""

from typing import Any

from zoo._errors import UsageError
from zoo.models._decoders import (
    deepseek_v3,
    gemma2,
    gemma3,
    gpt2,
    gpt_neox,
    llama,
    mixtral,
    olmo2,
    phi3,
    qwen3_moe,
)
from zoo.models._encoder_decoders import bart, t5, whisper
from zoo.models._encoders import bert, distilbert, modernbert, mpnet, roberta, xlm_roberta
from zoo.models._family import Family
from zoo.models._vision import clip, convnext, dinov2, resnet, vit

_OURS = [
    gpt2.FAMILY,
    llama.FAMILY,
    mixtral.FAMILY,
    gemma2.FAMILY,
    gemma3.FAMILY,
    phi3.FAMILY,
    olmo2.FAMILY,
    gpt_neox.FAMILY,
    qwen3_moe.FAMILY,
    deepseek_v3.FAMILY,
    bert.FAMILY,
    roberta.FAMILY,
    xlm_roberta.FAMILY,
    distilbert.FAMILY,
    mpnet.FAMILY,
    modernbert.FAMILY,
    t5.FAMILY,
    bart.FAMILY,
    whisper.FAMILY,
    resnet.FAMILY,
    vit.FAMILY,
    dinov2.FAMILY,
    convnext.FAMILY,
    clip.FAMILY,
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


def is_ours(family: Family) -> bool:
    return family in _OURS
