"""The messages in a row of the user's table."""

import json
from typing import Any, NamedTuple

from zoo._base import UsageError, parse_json
from zoo.data._tables.rows import Row, json_in, missing_column, whole_text

_ROLES = ("system", "developer", "user", "assistant", "tool")

Message = dict[str, Any]


class Columns(NamedTuple):
    messages: str
    prompt: str
    completion: str

    @property
    def names_a_pair(self) -> bool:
        """Whether the user chose a column for the prompt or completion, and none for messages."""
        chosen = (self.prompt, self.completion) != ("prompt", "completion")
        return chosen and self.messages == "messages"


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the messages to learn from


def conversation_in(row: Row, columns: Columns) -> Conversation:
    if row.get(columns.messages) and not columns.names_a_pair:
        messages, first = _with_system(_listed(row, columns.messages), row), 0
    elif columns.prompt in row and columns.completion in row:
        prompt = _with_system(_turn(row, columns.prompt, "user"), row)
        messages, first = prompt + _turn(row, columns.completion, "assistant"), len(prompt)
    elif columns.names_a_pair:
        absent = columns.completion if columns.prompt in row else columns.prompt
        raise missing_column(row, repr(absent), "Check --prompt-column and --completion-column.")
    elif columns.messages in row:
        raise UsageError(f"{row.place} has no messages. Fill it in, or delete it.")
    else:
        raise missing_column(
            row,
            f"{columns.messages!r}, nor both {columns.prompt!r} and {columns.completion!r}",
            "Name yours with --messages-column, or --prompt-column and --completion-column.",
        )
    answers = [
        i
        for i, message in enumerate(messages)
        if i >= first and message["role"] == "assistant" and message.get("weight") != 0
    ]
    if not answers:
        raise UsageError(f"{row.place} has no answer of the assistant to learn from.")
    return Conversation(messages, answers)


def _with_system(messages: list[Message], row: Row) -> list[Message]:
    """The column `system` comes first, unless the messages begin with their own."""
    if not str(row.get("system") or "").strip() or (messages and messages[0]["role"] == "system"):
        return messages
    return _turn(row, "system", "system") + messages


def _listed(row: Row, column: str) -> list[Message]:
    given = json_in(row[column], row) if isinstance(row[column], str) else row[column]
    if not isinstance(given, list):
        raise UsageError(
            f'{row.place} must have a JSON list under {column!r}, such as [{{"role": "user", '
            '"content": "Hello"}, {"role": "assistant", "content": "Hi"}].'
        )
    return [_checked(message, row) for message in given]


def _spells_messages(value: Any) -> bool:
    """Any other JSON in a text is what the model should read or say."""
    try:
        given = parse_json(value) if isinstance(value, str) else None
    except ValueError:
        return False
    if not isinstance(given, list) or not given:
        return False
    return all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in given)


def _turn(row: Row, column: str, role: str) -> list[Message]:
    value = row[column]
    if value is None or not str(value).strip():
        raise UsageError(f"{row.place} has an empty {column}. Fill it in, or delete the row.")
    if isinstance(value, list) or _spells_messages(value):
        return _listed(row, column)
    content = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return [{"role": role, "content": whole_text(content, row)}]


def _checked(given: Any, row: Row) -> Message:
    fields = given.items() if isinstance(given, dict) else ()
    message = {str(name).lower(): value for name, value in fields if value is not None}
    if calls := [name for name in ("tool_calls", "function_call") if message.get(name)]:
        raise UsageError(
            f"{row.place} has {calls[0]}, which zoo cannot train on. Write each call into the "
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
    return message | {"role": role, "content": whole_text(content, row)}


def _is_text(part: Any) -> bool:
    return isinstance(part, dict) and isinstance(part.get("text"), str)
