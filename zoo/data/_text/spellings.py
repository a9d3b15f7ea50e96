"""Keeping the spelling of a special token, where someone has typed it, from becoming that token.

A second tokenizer knows each special token only by a secret name, and so reads any text as text.
In what a chat template renders, the template's own tokens are given those names first. To tell
them from typed ones, each typed spelling passes through the template disguised.
"""

import contextlib
import datetime
import re
import secrets
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

import numpy as np

from zoo._base import UsageError, warn
from zoo.data._text.chat_template import MARK

_TO_READ_THEM = (
    "If the tokens are meant, add --read-special-tokens, or give the Tokenizer "
    "read_special_tokens=True."
)
# Digits come through any normaliser, and through a template's filters.
_SECRET = f"{secrets.randbelow(10**24):024}"
_DISGUISED = re.compile(rf"{_SECRET}0(\d{{7}})")


def point_out(spelled: str, where: str) -> None:
    warn(
        f"{where} spells the special token {spelled}, which is read as plain text. {_TO_READ_THEM}",
        stacklevel=3,
    )


def _secret_name(index: int) -> str:
    return f"{_SECRET}1{index:07}"


def _any_of(texts: Iterable[str]) -> str:
    """A pattern that takes the longest."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"


def _disguised(value: Any, characters: re.Pattern[str]) -> Any:
    """A copy in plain lists and dicts, with a code for each of those characters."""
    if isinstance(value, Mapping):
        return {_disguised(k, characters): _disguised(x, characters) for k, x in value.items()}
    if isinstance(value, str):
        return characters.sub(lambda found: f"{_SECRET}0{ord(found[0]):07}", value)
    if isinstance(value, np.ndarray | np.generic):
        return _disguised(value.tolist(), characters)
    if isinstance(value, list | tuple):
        return [_disguised(item, characters) for item in value]
    if value is None or isinstance(value, int | float | datetime.date):
        return value
    raise UsageError(
        f"A chat template takes texts, numbers, dates, lists and dictionaries, but was given a "
        f"{type(value).__name__}. Convert it to those."
    )


def _undisguised(text: str) -> str:
    return _DISGUISED.sub(lambda found: chr(int(found[1])), text)


class Spellings:
    """Of the `hidden` tokens of a tokenizer, given as the contents of its tokenizer.json."""

    def __init__(self, definition: Mapping[str, Any], hidden: Collection[str]):
        added = {token["content"]: token["id"] for token in definition.get("added_tokens") or []}
        vocabulary = definition["model"]["vocab"]
        pieces = vocabulary if isinstance(vocabulary, dict) else {piece for piece, _ in vocabulary}
        # A single character in the vocabulary has no other way to be written.
        texts = [text for text in hidden if len(text) > 1 or (text and text not in pieces)]
        self.ids = {added[text] for text in texts}
        self._names = {text: _secret_name(i) for i, text in enumerate(texts)}
        self._spelled, self._any_added = re.compile(_any_of(texts)), re.compile(_any_of(added))
        # These match one character: the first of a spelling, or any that could become that. But
        # not a letter, nor the start of a token such as <think>, since templates look for those.
        self._typed = re.compile(f"(?={_any_of(texts)}).", re.DOTALL)
        openers = _any_of({text[0] for text in texts if not text[0].isalnum()})
        others = _any_of(added.keys() - set(texts))
        self._suspect = re.compile(f"{self._typed.pattern}|(?={openers})(?!{others}).", re.DOTALL)

    def first_in(self, text: str) -> str | None:
        found = self._spelled.search(text)
        return None if found is None else found[0]

    def renamed(self, definition: Mapping[str, Any]) -> dict[str, Any]:
        """The second tokenizer, with the same ids.

        The vocabulary is renamed too, since a Unigram or WordLevel model would find a token there.
        """

        def name(text: str) -> str:
            return self._names.get(text, text)

        def is_plain(merge: str | list[str]) -> bool:
            parts = merge.split(" ") if isinstance(merge, str) else merge
            return self._names.keys().isdisjoint([*parts, "".join(parts)])

        model = dict(definition["model"])
        if isinstance(model["vocab"], dict):
            model["vocab"] = {name(text): number for text, number in model["vocab"].items()}
        else:
            model["vocab"] = [[name(text), score] for text, score in model["vocab"]]
        if model.get("unk_token"):
            model["unk_token"] = name(model["unk_token"])
        if model.get("merges"):
            model["merges"] = list(filter(is_plain, model["merges"]))
        anywhere = {"normalized": False, "single_word": False}
        added = [
            token | anywhere | {"content": name(token["content"])}
            if token["content"] in self._names
            else token
            for token in definition.get("added_tokens") or []
        ]
        return {**definition, "model": model, "added_tokens": added}

    def rendered(self, render: Callable[[Any], str], given: Any) -> str:
        """What `render` makes of a template's input, with the typed spellings in disguise."""
        typed, suspect = _disguised(given, self._typed), _disguised(given, self._suspect)
        text = render(typed)
        if suspect == typed:
            return text
        # By joining texts or cutting from them, a template can make a spelling that none had.
        careful = render(suspect)
        if len(self._spelled.findall(careful)) >= len(self._spelled.findall(text)):
            return text
        if _undisguised(careful) != _undisguised(text):
            raise UsageError(
                "The chat template turns a part of a message into one of the model's special "
                f"tokens. {_TO_READ_THEM} Otherwise take it out."
            )
        return careful

    def are_all_the_templates(self, rendered: str, tokens: Iterable[int]) -> bool:
        """Whether the first tokenizer has read no special token but the template's own."""
        if _SECRET in rendered:
            return False
        return sum(token in self.ids for token in tokens) <= len(self._spelled.findall(rendered))

    def for_renamed(self, rendered: str) -> str:
        """With secret names for the template's tokens, and typed spellings as they were typed."""
        named = self._any_added.sub(lambda found: self._names.get(found[0], found[0]), rendered)
        return _undisguised(named)


def marks_of_turns(
    render: Callable[[list[dict[str, str]]], str], added: Collection[str]
) -> list[str]:
    """Those of the `added` tokens that a template puts around its turns.

    DeepSeek's are not marked as special, and would still open a turn.
    """
    added, between = [text for text in added if text.strip()], []
    for roles in ("system user assistant user", "user assistant user") if added else ():
        with contextlib.suppress(UsageError):  # some templates have no system turn
            turns = [{"role": role, "content": MARK} for role in roles.split()]
            between = render(turns).split(MARK)
            break

    def is_a_mark(token: str) -> bool:
        """A tag with a partner, such as <think>, is one only if the two hold a content."""
        partner = "<" + token[2:] if token.startswith("</") else "</" + token[1:]
        places = {i for i, part in enumerate(between) if token in part}
        of_partner = {i for i, part in enumerate(between) if partner in part}
        return bool(places) and (partner not in added or bool(of_partner and of_partner != places))

    return list(filter(is_a_mark, added))
