"""Messages as people write them, in the form that chat templates take."""

import json
import re
from typing import Any

from zoo._base import UsageError
from zoo.data._tables.literals import value_in
from zoo.data._tables.row import Row, is_empty, whole_text

Message = dict[str, Any]

REASONING = ("reasoning_content", "reasoning", "thinking", "thought")
_ROLES = {role: role for role in ("system", "developer", "user", "assistant", "tool")}
_ROLES |= dict.fromkeys(("gpt", "chatgpt", "bot", "model", "function_call"), "assistant")
_ROLES |= dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool")
_ROLES |= {"human": "user"}
_SHAREGPT = {"from": "role", "value": "content"}
_MEDIA = ("image", "images", "audio", "video")


def structure_in(cell: Any, row: Row) -> Any:
    """A cell's list or object, which may be written as text. None if it holds something else."""
    if isinstance(cell, str):
        return value_in(cell, row)
    return _without_nulls(cell) if row.schema.pads_objects else cell


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _without_nulls(x) for name, x in value.items() if x is not None}
    return list(map(_without_nulls, value)) if isinstance(value, list) else value


def holds_messages(cell: Any, row: Row) -> bool:
    """Any other JSON in a text is what the model should read or say."""
    if isinstance(cell, list):
        return True
    if isinstance(cell, str) and not re.match(r"\s*\[?\s*\{", cell):
        return False
    try:
        given = structure_in(cell, row)
    except UsageError:
        return False
    if given is None:  # messages that were cut short are no text to learn either
        return re.match(r"""\s*\[\s*\{(['"])(role|from)\1:""", cell) is not None
    items = given if isinstance(given, list) else [given]
    return bool(items) and all(map(_is_a_message, items))


def _is_a_message(item: Any) -> bool:
    keys = {str(key).lower() for key in item} if isinstance(item, dict) else set()
    return any(keys >= pair for pair in ({"role", "content"}, {"role", "tool_calls"}, {*_SHAREGPT}))


def messages_in(cell: Any, column: str, row: Row) -> list[Message]:
    given = structure_in(cell, row)
    given = [given] if _is_a_message(given) else given
    if not isinstance(given, list):
        raise UsageError(
            f'{row.place} must have a JSON list under {column!r}, such as [{{"role": "user", '
            '"content": "Hello"}, {"role": "assistant", "content": "Hi"}].'
        )
    return [_message(message, row) for message in given]


def as_text(value: Any, row: Row) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)
    return whole_text(text, row)


def _message(given: Any, row: Row) -> Message:
    fields = given.items() if isinstance(given, dict) else ()
    message = {str(name).lower(): value for name, value in fields if value is not None}
    if "role" not in message and "from" in message:
        message = {_SHAREGPT.get(name, name): value for name, value in message.items()}
    named = str(message.get("role")).strip().lower()
    if named == "function_call":
        message["tool_calls"] = message.pop("content", None)
    calls = [message.pop(name, None) for name in ("tool_calls", "function_call")]
    if calls := [call for listed in calls if not is_empty(listed) for call in _calls(listed, row)]:
        message["tool_calls"] = calls
    role, content = _ROLES.get(named), message.get("content", "" if calls else None)
    if isinstance(content, list) and all(_is_text(part) for part in content):
        content = "".join(part["text"] for part in content)
    elif role == "tool" and content is not None:
        content = as_text(content, row)
    has_media = any(not is_empty(message.get(name)) for name in _MEDIA)
    if role is None or not isinstance(content, str) or has_media or (calls and role != "assistant"):
        raise UsageError(
            f'{row.place} has the message {str(given)[:80]}. Each needs a text as its "content", '
            'and a "role" that is one of system, developer, user, assistant, tool. Only the '
            "assistant calls tools."
        )
    return message | {"role": role, "content": whole_text(content, row)}


def _is_text(part: Any) -> bool:
    is_text = isinstance(part, dict) and isinstance(part.get("text"), str)
    return is_text and str(part.get("type") or "text").endswith("text")


def _calls(given: Any, row: Row) -> list[dict[str, Any]]:
    """Each as `{"type": "function", "function": {"name", "arguments"}}`."""
    listed, calls = structure_in(given, row), []
    for call in listed if isinstance(listed, list) else [listed]:
        function = call.get("function", call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise UsageError(
                f'{row.place} has the tool call {str(given)[:80]}. Write each as {{"function": '
                '{"name": "tides", "arguments": {"port": "Hull"}}}.'
            )
        beside = call if "function" in call else {"id": call["id"]} if "id" in call else {}
        arguments = function.get("arguments", function.get("parameters"))
        function = {"name": function["name"], "arguments": {} if arguments is None else arguments}
        calls.append({"type": "function"} | beside | {"function": function})
    return calls
