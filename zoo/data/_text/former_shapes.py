"""The conversation that runs of formats 1 and 2 saw in a row: four columns, and one mark."""

from typing import Any

from zoo._base import parse_json
from zoo.data._tables.row import Row
from zoo.data._text.messages import Message, as_text, messages_in
from zoo.data._text.shapes import Columns, Conversation


def former_conversation_in(row: Row, columns: Columns) -> Conversation:
    if row.get(columns.messages) and not columns.names_a_pair:
        messages, completion = messages_in(row[columns.messages], columns.messages, row), []
    else:
        messages = _turn(row, columns.prompt, "user")
        completion = _turn(row, columns.completion, "assistant")
    if str(row.get("system") or "").strip() and not (messages and messages[0]["role"] == "system"):
        messages = _turn(row, "system", "system") + messages
    answers = [
        i
        for i, message in enumerate(messages + completion)
        if (i >= len(messages) or not completion)
        and message["role"] == "assistant"
        and message.get("weight") != 0
    ]
    return Conversation(messages + completion, answers, {})


def _turn(row: Row, column: str, role: str) -> list[Message]:
    if isinstance(cell := row.get(column), list) or _spells_messages(cell):
        return messages_in(cell, column, row)
    return [{"role": role, "content": as_text(cell, row)}]


def _spells_messages(cell: Any) -> bool:
    try:
        given = parse_json(cell) if isinstance(cell, str) else None
    except ValueError:
        return False
    if not isinstance(given, list) or not given:
        return False
    return all(isinstance(item, dict) and {"role", "content"} <= item.keys() for item in given)
