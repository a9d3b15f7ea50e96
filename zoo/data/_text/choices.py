"""Questions with several choices, of which a language model should find the right one likeliest."""

import string
from typing import Any, NamedTuple

from zoo._base import UsageError
from zoo.data._tables.row import Row, is_empty, missing_column
from zoo.data._text.messages import as_text, structure_in

_QUESTION = ("question", "prompt", "query", "ctx")
_CHOICES = ("choices", "options", "endings")
_ANSWER = ("label", "answer", "answerkey", "gold")


class Question(NamedTuple):
    text: str
    choices: list[str]
    right: int


def has_choices(row: Row) -> bool:
    return any(name in row for name in _CHOICES)


def question_in(row: Row) -> Question:
    """A `context` or `passage` comes before the question."""
    question, listed, answer = (_cell(row, names) for names in (_QUESTION, _CHOICES, _ANSWER))
    listed, keys = structure_in(listed, row), list(string.ascii_uppercase)
    if isinstance(listed, dict) and isinstance(listed.get("text"), list):
        listed, keys = listed["text"], listed.get("label") or keys
    elif isinstance(listed, dict):
        listed, keys = list(listed.values()), list(listed)
    if not isinstance(listed, list) or len(listed) < 2 or any(map(is_empty, listed)):
        raise UsageError(f'{row.place} must have a list of choices, such as ["red", "green"].')
    choices, spelled = [as_text(choice, row) for choice in listed], str(answer).strip()
    if isinstance(answer, int):
        found = {answer}
    elif spelled in map(str, keys):
        found = {list(map(str, keys)).index(spelled)}
    else:
        found = {i for i, choice in enumerate(choices) if spelled in (choice.strip(), str(i))}
    if len(found) != 1 or not 0 <= min(found) < len(choices):
        raise UsageError(
            f"{row.place} has the answer {answer!r}, which does not name exactly one choice. Give "
            "its letter, its text, or its index from 0."
        )
    before = [row[name] for name in ("context", "passage") if not is_empty(row.get(name))]
    return Question("\n\n".join(as_text(x, row) for x in [*before, question]), choices, min(found))


def _cell(row: Row, names: tuple[str, ...]) -> Any:
    if (name := next((x for x in names if not is_empty(row.get(x))), None)) is None:
        raise missing_column(row, f"{names[0]!r} that is filled in", "Rename one.")
    return row[name]
