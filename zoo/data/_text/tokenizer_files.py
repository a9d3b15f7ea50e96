"""The files of a checkpoint's tokenizer."""

import json
import re
from typing import Any

from zoo._base import LONGEST_ROW, Repository, check_number, read_text
from zoo.data._former import is_former
from zoo.data._text.tokenizer_classes import class_for
from zoo.data._text.wordpiece import VOCABULARY, wordpiece

TEMPLATE, SETTINGS = "chat_template.jinja", "tokenizer_config.json"
_FOR_TOOLS = "additional_chat_templates/tool_use.jinja"
_LONGEST_DEFINITION = 2**28  # characters
# Settings that name files of the checkpoint, which an export does not have.
_FILES = r"_?name_or_path|\w+_file"


def definition_and_settings(files: Repository) -> tuple[str, dict[str, Any]]:
    vocabulary = None if files.find("tokenizer.json") else files.find(VOCABULARY)
    path = vocabulary or files.need("tokenizer.json")
    settings = {
        name: value.get("content", value) if isinstance(value, dict) else value
        for name, value in (_stored_settings(files) | _templates(files)).items()
        if not re.fullmatch(_FILES, name)
    }
    if (length := settings.get("model_max_length")) is not None:
        check_number(f"The model_max_length of {files.name}", length)
    if named := class_for(settings, _json_or_empty(files, "config.json")):
        settings["tokenizer_class"] = named
    if "added_tokens_decoder" not in settings and (
        added := _json_or_empty(files, "added_tokens.json")
    ):
        settings["added_tokens_decoder"] = _as_listed(added, settings, files)
    if vocabulary is None:
        return read_text(path, _LONGEST_DEFINITION), settings
    listed = settings.get("added_tokens_decoder") or {}
    added = {token["content"]: int(number) for number, token in listed.items()}
    return json.dumps(wordpiece(vocabulary, settings, added)), settings


def _json_or_empty(files: Repository, name: str) -> dict[str, Any]:
    return files.json(name) if files.find(name) else {}


def _stored_settings(files: Repository) -> dict[str, Any]:
    """Checkpoints from before the list of added tokens keep the special ones in a file apart."""
    settings = files.json(SETTINGS) if files.find(SETTINGS, is_decisive=True) else {}
    special = _json_or_empty(files, "special_tokens_map.json")
    is_old = "added_tokens_decoder" not in settings and not is_former()
    return settings | special if is_old else special | settings


def _as_listed(
    added: dict[str, int], settings: dict[str, Any], files: Repository
) -> dict[str, Any]:
    """Where tokenizer.json has such a token too, it knows more about it."""
    special = [*settings.values(), *(settings.get("additional_special_tokens") or [])]
    listed = {str(i): {"content": text, "special": text in special} for text, i in added.items()}
    if path := files.find("tokenizer.json"):
        for token in json.loads(read_text(path, _LONGEST_DEFINITION)).get("added_tokens") or []:
            listed[str(token.pop("id"))] = token
    return listed


def _templates(files: Repository) -> dict[str, Any]:
    if (default := files.find(TEMPLATE)) is None:
        return {}
    if not (for_tools := default.parent / _FOR_TOOLS).is_file():
        return {"chat_template": read_text(default, LONGEST_ROW)}
    paths = {"default": default, "tool_use": for_tools}
    listed = [{"name": name, "template": read_text(x, LONGEST_ROW)} for name, x in paths.items()]
    return {"chat_template": listed}
