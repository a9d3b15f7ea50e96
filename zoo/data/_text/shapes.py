"""The conversation in a row of the user's table, in any of the usual shapes."""

from collections.abc import Collection
from typing import Any, NamedTuple

from zoo._base import UsageError
from zoo.data._tables.row import Row, is_empty, missing_column
from zoo.data._tables.structure import column_name
from zoo.data._text.loss_masks import learned_among, to_skip
from zoo.data._text.messages import (
    REASONING,
    Message,
    as_text,
    holds_messages,
    messages_in,
    structure_in,
)

# By the usual name of each part, the others that it goes by.
_OTHER_NAMES = {
    "messages": ("conversations", "conversation"),
    "prompt": ("instruction",),
    "completion": ("output", "response"),
    "system": ("system_prompt",),
    "tools": ("functions",),
}
_AFTER_THE_PROMPT = ("input", "context")
# What these hold must be in the conversation, whether they are read or only repeat a part of it.
_PAIR = ("prompt", "completion", *_OTHER_NAMES["prompt"], *_OTHER_NAMES["completion"])
_BESIDE = ("system", *_OTHER_NAMES["system"], "history", *_AFTER_THE_PROMPT, *REASONING)
_MEDIA = ("image", "images", "audio", "audios", "video", "videos")


class Columns(NamedTuple):
    messages: str = "messages"
    prompt: str = "prompt"
    completion: str = "completion"

    @property
    def names_a_pair(self) -> bool:
        """Whether the user chose a column for the prompt or completion, and none for messages."""
        chosen = (self.prompt, self.completion) != ("prompt", "completion")
        return chosen and self.messages == "messages"


class Conversation(NamedTuple):
    messages: list[Message]
    answers: list[int]  # the messages to learn from
    variables: dict[str, Any]  # for the template
    is_plain: bool = False  # whether it is a prompt's text and a completion's, or one text alone


def conversation_in(row: Row, columns: Columns, skip: Collection[str] = ()) -> Conversation:
    row = row.only(name for name in row if name not in skip)
    listed, prompt, completion = (_column(row, name) for name in columns)
    if listed and not columns.names_a_pair:
        messages, first = messages_in(row[listed], listed, row), 0
        if completion and messages and messages[-1]["role"] != "assistant":
            messages += _turn(row, completion, "assistant")
    elif prompt and completion:
        messages = _prompt(row, prompt, completion)
        first = len(messages)
        messages += _turn(row, completion, "assistant")
    elif isinstance(row.get("text"), str) and not (prompt or completion) and columns == Columns():
        messages, first = _turn(row, "text", "assistant"), 0
    else:
        raise _without_a_conversation(row, columns)
    if not any(message["role"] == "assistant" for message in messages[first:]):
        raise UsageError(f"{row.place} has no answer of the assistant to learn from.")
    earlier, is_a_pair = _earlier(row, messages), not listed or columns.names_a_pair
    messages, first = earlier + messages, first and first + len(earlier)
    messages = [{k: x for k, x in each.items() if k not in skip} for each in messages]
    _check_all_is_read(row, messages, columns)
    answers = [i for i in range(first, len(messages)) if messages[i]["role"] == "assistant"]
    cells = [row[name] for name in (prompt, completion) if name]
    is_plain = is_a_pair and not earlier and not any(holds_messages(x, row) for x in cells)
    variables = _variables(row)
    learned = learned_among(messages, answers, row)
    return Conversation(messages, learned, variables, is_plain and not variables)


def _column(row: Row, name: str) -> str | None:
    """The one that is filled in, by any of its names."""
    names = (name, *_OTHER_NAMES.get(name, ()))
    return next((each for each in names if not is_empty(row.get(each))), None)


def _without_a_conversation(row: Row, columns: Columns) -> UsageError:
    def is_there(name: str) -> bool:
        return any(each in row for each in (name, *_OTHER_NAMES.get(name, ())))

    pair = (columns.prompt, columns.completion)
    if all(map(is_there, pair)):
        empty = columns.completion if _column(row, columns.prompt) else columns.prompt
        return UsageError(f"{row.place} has an empty {empty}. Fill it in, or delete the row.")
    if columns.names_a_pair:
        absent = columns.completion if is_there(columns.prompt) else columns.prompt
        return missing_column(row, repr(absent), "Check --prompt-column and --completion-column.")
    if is_there(columns.messages):
        return UsageError(f"{row.place} has no messages. Fill it in, or delete it.")
    return missing_column(
        row,
        f"{columns.messages!r}, nor both {columns.prompt!r} and {columns.completion!r}",
        "Name yours with --messages-column, or --prompt-column and --completion-column.",
    )


def _turn(row: Row, column: str, role: str) -> list[Message]:
    if holds_messages(row[column], row):
        return messages_in(row[column], column, row)
    return [{"role": role, "content": as_text(row[column], row)}]


def _prompt(row: Row, prompt: str, completion: str) -> list[Message]:
    """Alpaca's input follows its instruction."""
    messages, taken = _turn(row, prompt, "user"), (column_name(prompt), column_name(completion))
    for name in _AFTER_THE_PROMPT:
        if name not in taken and not is_empty(row.get(name)) and messages:
            messages[-1]["content"] += "\n\n" + as_text(row[name], row)
    return messages


def _earlier(row: Row, messages: list[Message]) -> list[Message]:
    """The columns `system` and `history` come first, unless the messages begin with their own."""
    if messages[0]["role"] == "system":
        return []
    system = _column(row, "system")
    return (_turn(row, system, "system") if system else []) + _history(row)


def _history(row: Row) -> list[Message]:
    """Messages, or pairs of a question and its answer."""
    turns = [] if is_empty(row.get("history")) else structure_in(row["history"], row)
    if isinstance(turns, list) and all(isinstance(x, list) and len(x) == 2 for x in turns):
        roles = ("user", "assistant")
        turns = [{"role": roles[i], "content": pair[i]} for pair in turns for i in (0, 1)]
    return messages_in(turns, "history", row)


def _variables(row: Row) -> dict[str, Any]:
    def structure(column: str | None, kind: type, example: str) -> Any:
        if column is None:
            return kind()
        if not isinstance(found := structure_in(row[column], row), kind):
            raise UsageError(
                f"{row.place} must have JSON such as {example} under {column!r}. {to_skip(column)}"
            )
        return found

    options = _column(row, "chat_template_kwargs")
    variables = dict(structure(options, dict, '{"enable_thinking": false}'))
    for name in map(str, variables):
        if name in ("messages", "add_generation_prompt") or name.endswith("_token"):
            raise UsageError(f"{row.place} has {name} under {options!r}, but zoo sets that itself.")
    for name, example in (("tools", '[{"function": ...}]'), ("documents", '[{"text": ...}]')):
        if listed := structure(_column(row, name), list, example):
            variables[name] = [structure_in(x, row) or x for x in listed]
    return variables


def _check_all_is_read(row: Row, messages: list[Message], columns: Columns) -> None:
    def squeezed(texts: list[Any]) -> str:
        return "".join("".join(map(str, texts)).split())

    pair = () if columns.names_a_pair else _PAIR  # or else the user has chosen among those
    names = [*pair, *_BESIDE, *_MEDIA]
    said = squeezed([x.get(name, "") for x in messages for name in (*REASONING, "content")])
    for name in names:
        if is_empty(row.get(name)):
            continue
        turns = _history(row) if name == "history" else _texts_in(row, name)
        if name in _MEDIA or not all(squeezed([turn["content"]]) in said for turn in turns):
            raise UsageError(
                f"{row.place} has something under {name!r} that its conversation lacks. Put it "
                f"into the messages as text. {to_skip(name)}"
            )


def _texts_in(row: Row, name: str) -> list[Message]:
    """Of a column that may hold anything."""
    try:
        return _turn(row, name, "user")
    except UsageError:
        return [{"content": as_text(row[name], row)}]
