"""A family's table of the keys of config.json, which drives both reading and writing."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

from zoo._base import UsageError
from zoo.models._formats.extras import GENERATION_LACKED, GENERATION_SETTINGS, SAMPLING_LACKED

# Keys that any config may have. Each is checked on loading, or does not
# change what a model computes.
OF_ANY_CONFIG = "|".join(
    [
        r"auto_map|pruned_heads|add_cross_attention|is_(encoder_decoder|decoder|causal)",
        r"\w+_token_id|tie_\w+|use_(cache|bfloat16)|output_\w+|return_dict\w*|torchscript",
        r"chunk_size_feed_forward|gradient_checkpointing|attn_implementation|tokenizer_class",
        r"problem_type|finetuning_task|task_specific_params|prefix",
        r"diversity_penalty|remove_invalid_values",
        *(GENERATION_SETTINGS | GENERATION_LACKED | SAMPLING_LACKED),
    ]
)

_OURS: Any = object()


@dataclasses.dataclass(frozen=True)
class Key:
    """A row of the table. A field's name alone stands for `Key(name)`.

    Args:
        field: of our config, which holds the key's value as it is.
        default: transformers', where that is not the field's own.
        only: the values that zoo implements. Any other is refused.
        same_as: another key, which transformers takes this one for.
    """

    field: str | None = None
    default: Any = _OURS
    only: tuple[Any, ...] | None = None
    same_as: str | None = None


Keys = Mapping[str, Key | str]

BY_HAND = Key()  # the family's own code reads it
NO_EFFECT = Key()  # its name may be a regular expression


def _rows(keys: Keys) -> dict[str, Key]:
    return {name: Key(row) if isinstance(row, str) else row for name, row in keys.items()}


def checked(stored: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    """`stored` with transformers' defaults, if zoo implements all that it says."""
    rows = _rows(keys)
    require(stored, **{name: row.only for name, row in rows.items() if row.only is not None})
    defaults = {name: row.default for name, row in rows.items() if row.default is not _OURS}
    aliased = {row.same_as: stored[n] for n, row in rows.items() if row.same_as and n in stored}
    return {**defaults, **stored, **aliased}


def read_keys(stored: Mapping[str, Any], keys: Keys) -> dict[str, Any]:
    """Fields of the config. An absent key keeps the field's default."""
    stored = checked(stored, keys)
    return {row.field: stored[n] for n, row in _rows(keys).items() if row.field and n in stored}


def write_keys(config: Any, keys: Keys) -> dict[str, Any]:
    return {name: getattr(config, row.field) for name, row in _rows(keys).items() if row.field}


def other_settings(keys: Keys) -> str:
    """For `Family.other_settings`. An export keeps a checked key that any config may have."""
    return "|".join(
        name
        for name, row in _rows(keys).items()
        if row.field is None and (row.only is None or not re.fullmatch(OF_ANY_CONFIG, name))
    )


def require(stored: Mapping[str, Any], **allowed: tuple[Any, ...]) -> None:
    """Refuses a setting that we would otherwise only approximate. An absent one is fine."""
    for name, values in allowed.items():
        if (value := stored.get(name)) not in (None, *values):
            raise UsageError(
                f"config.json has {name}={value!r}, which zoo does not implement"
                + (f"; it supports {' or '.join(map(repr, values))}." if values else ".")
            )


def read_labels(stored: Mapping[str, Any], classifier: bool) -> dict[str, Any]:
    if not classifier:
        return {"num_classes": None}
    names = stored.get("id2label") or {}
    count = len(names) or stored.get("num_labels", 2)
    labels = tuple(str(names.get(str(i), f"LABEL_{i}")) for i in range(count))
    return {"num_classes": count, "labels": None if labels == _unnamed(count) else labels}


def write_labels(config: Any) -> dict[str, Any]:
    if config.num_classes is None:
        return {}
    labels = config.labels or _unnamed(config.num_classes)
    return {"id2label": dict(enumerate(labels)), "label2id": {n: i for i, n in enumerate(labels)}}


def _unnamed(count: int) -> tuple[str, ...]:
    return tuple(f"LABEL_{i}" for i in range(count))


def architecture(stored: Mapping[str, Any], *known: str) -> str:
    """Which of `known` a checkpoint is; the first, if it does not say."""
    require(stored, architectures=([], *([name] for name in known)))
    return (stored.get("architectures") or known)[0]


def read_local_layers(
    stored: Mapping[str, Any], otherwise: Sequence[bool], local: str = "sliding_attention"
) -> tuple[bool, ...]:
    """For each layer, or as a pattern to repeat: whether it is `local`, and not full attention."""
    if (kinds := stored.get("layer_types")) is None:
        return tuple(otherwise)
    for kind in kinds:
        require({"layer_types": kind}, layer_types=(local, "full_attention"))
    if len(kinds) != stored["num_hidden_layers"]:
        raise UsageError(
            f"config.json has {len(kinds)} layer_types, but {stored['num_hidden_layers']} layers."
        )
    return tuple(kind == local for kind in kinds)


def write_local_layers(layers: Sequence[bool], local: str = "sliding_attention") -> dict[str, Any]:
    return {"layer_types": [local if x else "full_attention" for x in layers]}
