"""Reading and writing a checkpoint's config.json and generation_config.json."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Mapping
from typing import Any

from zoo._base import (
    MALFORMED,
    Repository,
    UsageError,
    first_few,
    interpreting,
    warn,
)
from zoo._pretrained.counts import check_counts
from zoo._pretrained.wrapping import CONFIG, Stored
from zoo.models import OF_ANY_CONFIG, Extras, Family, Layout, is_ours, require

GENERATION = "generation_config.json"
_MOST_SUSPECTS = 200  # keys that are tried, to find the one that a config fails on
_TOKEN_IDS = {
    "bos_id": "bos_token_id",
    "eos_id": "eos_token_id",
    "start_id": "decoder_start_token_id",
}

# Keys that any config may have. These describe the file, or a head's classes, and are not kept.
_OF_THE_FILE = r"_.*|transformers.*|(torch_)?dtype|id2label|label2id|num_labels"


class Settings:
    """Whatever would change the mathematics is implemented or refused."""

    def __init__(self, repository: Repository, options: Mapping[str, Any]):
        whole = Stored.of(repository)
        self.stored = stored = whole.config
        self.family, self.layout = whole.family, Layout(whole.wrapper)
        self.options, self.origin = dict(options), repository.pinned(CONFIG)
        self.file = f"The {CONFIG} of {repository.name}"
        check_counts(stored, self.file)
        try:
            require(stored, pruned_heads=({},), add_cross_attention=(False,))
            # Code of its own is harmless only where transformers is known to do without it.
            if not re.fullmatch(self.family.other_settings or "(?!)", "auto_map"):
                require(stored, auto_map=({},))
            written = _rewritten(self.family, stored)
        except UsageError as error:
            raise UsageError(f"{repository.name}: {error}") from error
        generates = self.family.kind in ("decoder", "seq2seq", "speech")
        self.generation = _generation(repository) if generates else None
        self.others = {
            key: value
            for key, value in stored.items()
            if key not in written and not re.fullmatch(_OF_THE_FILE, key)
        }
        if self.family.other_settings is not None:
            known = f"{OF_ANY_CONFIG}|{self.family.other_settings}"
            if unknown := [key for key in self.others if not re.fullmatch(known, key)]:
                warn(
                    f"The config.json of {repository.name} has {first_few(unknown)}, which is no "
                    f"setting of {stored['model_type']} that zoo knows. It has no effect here.",
                    stacklevel=3,
                )

    def config(self, tensors: set[str] | None) -> Any:
        with interpreting(self.file):
            config = self.family.read_config(self.stored, tensors)
        fields = vars(config)
        if unknown := self.options.keys() - fields.keys():
            raise UsageError(
                f"{type(config).__name__} has no {min(unknown)}, only {', '.join(fields)}."
            )
        changes: dict[str, Any] = {
            "extras": Extras(self.others, self.generation, self.layout).as_field()
        }
        changes["origin"] = self.origin
        for field, key in _TOKEN_IDS.items():
            if self.generation and self.generation.get(key) is not None:
                changes[field] = self.generation[key]
        if self.options.get("dropout") == 0:  # of every kind
            changes |= {field: 0.0 for field in fields if field.endswith("_dropout")}
        changes = {field: value for field, value in changes.items() if field in fields}
        return dataclasses.replace(config, **(changes | dict(self.options)))

    def replace_head(self, fields: Mapping[str, Any], problem_type: str | None) -> None:
        """With that of an adapter. `fields` are the config's."""
        own = vars(self.family.read_config(self.stored, None))
        if "num_classes" not in own:
            raise UsageError(
                f"The adapter is for a classifier, which zoo's {self.family.model.__name__} cannot "
                "be. Use one of the encoders or image models."
            )
        self.options = {name: x for name, x in fields.items() if name in own} | self.options
        self.others.pop("problem_type", None)
        if problem_type is not None:
            self.others["problem_type"] = problem_type


def _rewritten(family: Family, stored: dict[str, Any]) -> dict[str, Any]:
    """The config as we would write it. On the way, a value of the wrong kind is named."""

    def rewrite(settings: dict[str, Any]) -> dict[str, Any]:
        return family.write_config(family.read_config(settings, None))

    def is_at_fault(key: str) -> bool:
        try:
            rewrite({name: value for name, value in stored.items() if name != key})
        except MALFORMED:
            return False
        return True

    def wrong_kind(key: str) -> UsageError:
        return UsageError(
            f"{CONFIG} has {key}={json.dumps(stored[key])[:80]}, which is no valid value for "
            "it. Correct it, or fetch the file again."
        )

    try:
        written = rewrite(stored)
    except UsageError:
        raise
    except MALFORMED as error:
        if (key := next(filter(is_at_fault, list(stored)[:_MOST_SUSPECTS]), None)) is not None:
            raise wrong_kind(key) from error
        with interpreting(CONFIG) if is_ours(family) else contextlib.nullcontext():
            raise
    for key, value in written.items():  # the text "false" would count as true
        if isinstance(value, bool) and isinstance(stored.get(key), str | list | dict):
            raise wrong_kind(key)
    return written


def _generation(repository: Repository) -> dict[str, Any] | None:
    return repository.json(GENERATION) if repository.find(GENERATION, is_decisive=True) else None


def settings_files(family: Family, config: Any) -> dict[str, dict[str, Any]]:
    """The contents of an export's JSON files, by name."""
    extras, written = Extras.of(config), family.write_config(config)
    files = {CONFIG: _still_true(extras.config, written, family) | written}
    if extras.generation is not None:
        ids = {key: written[key] for key in _TOKEN_IDS.values() if written.get(key) is not None}
        files[GENERATION] = extras.generation | ids
    return files


def _still_true(kept: dict[str, Any], written: dict[str, Any], family: Family) -> dict[str, Any]:
    """Without another spelling of a setting, such as an older one, once the setting has changed."""

    def read(stored: dict[str, Any]) -> Any:
        try:
            return family.read_config(json.loads(json.dumps(stored)), None)
        except MALFORMED:
            return None

    known, expected = family.other_settings or "(?!)", read(written)
    found = {key: x for key, x in kept.items() if not re.fullmatch(known, key)}
    for key in kept.keys() - found.keys():
        if read(found | {key: kept[key]} | written) == expected:
            found[key] = kept[key]
    return dict(sorted(found.items()))
