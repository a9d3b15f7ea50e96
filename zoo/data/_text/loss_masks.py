"""The fields with which a data set marks an answer as one to learn, or not."""

import re
from collections.abc import Mapping
from typing import Any

from zoo._base import UsageError
from zoo.data._tables.row import Row, is_empty
from zoo.data._text.messages import Message, structure_in

# The value of each that means "learn it".
MARKS = dict.fromkeys(("weight", "loss", "loss_mask", "step_loss_mask", "kto_tag"), True)
MARKS |= dict.fromkeys(("train", "training", "trainable", "learn"), True)
MARKS |= {"masked": False, "label": True}
# These also choose or weigh what is learned, in ways that zoo does not know.
_OTHER_MARKS = r"(\w+_)?masks?|train_(on|detail)\w*|(sample|loss)_(weight|scale)s?"
_TRUTHS = {"true": True, "1": True, "1.0": True, "false": False, "0": False, "0.0": False}


def to_skip(name: str) -> str:
    return f"To train without it, add --skip {name}."


def is_a_mark(name: str) -> bool:
    return name in MARKS or re.fullmatch(_OTHER_MARKS, name) is not None


def _says_to_learn(name: str, value: Any, row: Row) -> bool:
    spelled = str(value).strip().lower()
    if name == "label" and spelled not in ("false", "0", "0.0"):
        return True  # or it names a class
    if name == "label" and spelled != "false":
        raise UsageError(
            f"{row.place} has the label 0, which has two readings: an answer not to learn, or a "
            f"class. For the first, write true and false. {to_skip(name)}"
        )
    if name not in MARKS or spelled not in _TRUTHS:
        raise UsageError(
            f"{row.place} has {name}={str(value)[:40]}, but an answer is learned whole or not at "
            f'all. Mark one that is not with "weight": 0. {to_skip(name)}'
        )
    return _TRUTHS[spelled] == MARKS[name]


def _marks_in(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {name: x for name, x in fields.items() if is_a_mark(name) and not is_empty(x)}


def learned_among(messages: list[Message], answers: list[int], row: Row) -> list[int]:
    """A row's mark is one value for all its answers, or a list with one for each message."""
    marks = [list(_marks_in(message).items()) for message in messages]
    for index, message in enumerate(messages):
        for name, value in marks[index] if message["role"] != "assistant" else ():
            if name not in ("weight", "label") and _says_to_learn(name, value, row):
                raise UsageError(
                    f"{row.place} marks a message of the {message['role']} to be learned, with "
                    f"{name}={value}, but only the assistant's are. {to_skip(name)}"
                )
    for name, value in _marks_in(row).items():
        listed = structure_in(value, row)
        is_each = isinstance(listed, list) and len(listed) == len(messages)
        for index in answers:
            marks[index].append((name, listed[index] if is_each else value))
    return [i for i in answers if all([_says_to_learn(name, x, row) for name, x in marks[i]])]
