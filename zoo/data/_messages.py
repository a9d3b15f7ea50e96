"""The messages in a row of the user's table."""

import json
from typing import Any, NamedTuple

from zoo._errors import UsageError
from zoo.data._rows import Row, missing_column

_ROLES = ("system", "developer", "user", "assistant", "tool")


class Columns(NamedTuple):
    messages: str
    prompt: str
    completion: str


class Conversation(NamedTuple):
    messages: list[dict[str, Any]]
    answers: list[int]  # the messages to learn from


def conversation_in(row: Row, columns: Columns) -> Conversation:
    if row.get(columns.messages):
        given, first = _listed(row, columns.messages), 0
    elif columns.prompt in row and columns.completion in row:
        system = _turn(row, "system", "system") if row.get("system") else []
        prompt = system + _turn(row, columns.prompt, "user")
        given, first = prompt + _turn(row, columns.completion, "assistant"), len(prompt)
    elif columns.messages in row:
        raise UsageError(f"{row.place} has no messages. Fill it in, or delete it.")
    else:
        raise missing_column(
            row,
            f"{columns.messages!r}, nor both {columns.prompt!r} and {columns.completion!r}",
            "Name yours with --messages-column, or --prompt-column and --completion-column.",
        )
    messages = [_checked(message, row) for message in given]
    answers = [
        i
        for i, message in enumerate(messages)
        if i >= first and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not answers:
        raise UsageError(f"{row.place} has no answer of the assistant to learn from.")
    return Conversation(messages, answers)


def _listed(row: Row, column: str) -> list[Any]:
    value = row[column]
    if isinstance(value, str):  # as in a CSV file
        try:
            value = json.loads(value)
        except ValueError:
            value = None
    if not isinstance(value, list):
        raise UsageError(
            f'{row.place} must have a JSON list under {column!r}, such as [{{"role": "user", '
            '"content": "Hello"}, {"role": "assistant", "content": "Hi"}].'
        )
    return value


def _turn(row: Row, column: str, role: str) -> list[Any]:
    value = row[column]
    if value is None or not str(value).strip():
        raise UsageError(f"{row.place} has an empty {column}. Fill it in, or delete the row.")
    if isinstance(value, list):
        return value
    return [{"role": role, "content": value if isinstance(value, str) else json.dumps(value)}]


def _checked(given: Any, row: Row) -> dict[str, Any]:
    fields = given.items() if isinstance(given, dict) else ()
    message = {str(name).lower(): value for name, value in fields if value is not None}
    if message.get("tool_calls"):
        raise UsageError(
            f"{row.place} has tool_calls, which zoo cannot train on. Write each call into the "
            "content of its message, as the model should say it."
        )
    role, content = str(message.get("role")).strip().lower(), message.get("content")
    if isinstance(content, list) and all(_is_text(part) for part in content):
        content = "".join(part["text"] for part in content)
    if role not in _ROLES or not isinstance(content, str):
        raise UsageError(
            f'{row.place} has the message {str(given)[:80]}. Each needs a text as its "content", '
            f'and a "role" that is one of {", ".join(_ROLES)}.'
        )
    return message | {"role": role, "content": content}


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
