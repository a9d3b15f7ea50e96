"""Following each text of a conversation through a chat template.

A numbered tag is put at the end of each. Where the tags come out shows where the template has
written the texts, and which it has left out.
"""

import re
import secrets
from collections.abc import Mapping
from typing import Any, NamedTuple

from zoo.data._former import is_former
from zoo.data._text.messages import REASONING, Message

_SECRET = f"{secrets.randbelow(10**24):024}"  # digits come through a template's filters
_TAG = re.compile(rf"{_SECRET}(\d{{8}})")
_MARKUP = re.compile(r"(</?\w+>)")  # such as </think>, at which templates cut a content


class Piece(NamedTuple):
    """A text that was given a tag."""

    message: int | None  # None for what is in a variable
    field: str
    text: str


class Place(NamedTuple):
    end: int  # in the text without tags
    number: int  # of the piece


class Tagger:
    def __init__(self) -> None:
        self.pieces: list[Piece] = []

    def tag(self, text: str, message: int | None, field: str) -> str:
        """Before any space at its end, which a template may trim."""
        self.pieces.append(Piece(message, field, text))
        end = len(text.rstrip())
        return f"{text[:end]}{_SECRET}{len(self.pieces) - 1:08}{text[end:]}"

    def message(self, message: Message, index: int) -> Message:
        tagged = dict(message)
        for field in () if is_former() else REASONING:
            if isinstance(text := message.get(field), str) and text.strip():
                tagged[field] = self.tag(text, index, field)
        tagged["content"] = self._content(message, index)
        if calls := message.get("tool_calls"):
            tagged["tool_calls"] = [self._named(call, index, "tool_calls") for call in calls]
        return tagged

    def _content(self, message: Message, index: int) -> str:
        """Each part between markup has a tag, and so has the very end of an answer."""
        parts, before = _MARKUP.split(message["content"]), len(self.pieces)
        ends_in_markup = not parts[-1].strip()
        parts[::2] = [self.tag(x, index, "content") if x.strip() else x for x in parts[::2]]
        is_an_answer = message["role"] == "assistant" and not message.get("tool_calls")
        has_no_tag = len(self.pieces) == before and len(parts) > 1
        if ends_in_markup and (is_an_answer or has_no_tag):
            parts[-1] = self.tag(parts[-1], index, "content")
        return "".join(parts)

    def variables(self, variables: Mapping[str, Any]) -> dict[str, Any]:
        listed = {name: variables[name] for name in ("tools", "documents") if variables.get(name)}
        tagged = {name: [self._named(x, None, name) for x in xs] for name, xs in listed.items()}
        return {**variables, **tagged}

    def _named(self, item: Any, index: int | None, field: str) -> Any:
        """A tool or a call is followed by its name, and a document by its text."""
        if not isinstance(item, dict):
            return self.tag(str(item), index, field)
        if isinstance(item.get("function"), dict):
            return item | {"function": self._named(item["function"], index, field)}
        texts = [key for key, value in item.items() if isinstance(value, str)]
        key = next((x for x in ("text", "contents", "name", *texts) if x in texts), None)
        return item if key is None else item | {key: self.tag(item[key], index, field)}


def untagged(rendered: str) -> tuple[str, list[Place]]:
    """The text without tags, and where they stood, in order."""
    parts, places, end = _TAG.split(rendered), [], 0
    for text, number in zip(parts[::2], parts[1::2], strict=False):
        end += len(text)
        places.append(Place(end, int(number)))
    return "".join(parts[::2]), places
