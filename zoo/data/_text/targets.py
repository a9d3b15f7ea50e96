"""The tokens of a conversation, and which of them are learned."""

import json
from collections.abc import Callable

import numpy as np
from jaxtyping import Int

from zoo._base import UsageError, parse_json
from zoo.data._former import is_former
from zoo.data._text.answers import Rendering, Template, in_common
from zoo.data._text.loss_masks import to_skip
from zoo.data._text.messages import Message
from zoo.data._text.shapes import Conversation
from zoo.data._text.tokenizer import Tokenizer

Tokenized = Int[np.ndarray, "2 time"]  # tokens, and targets or -1


def plainly_tokenized(tokenizer: Tokenizer, conversation: Conversation) -> Tokenized:
    """With no template, a completion follows its prompt directly, and the end token follows it."""
    *prompt, completion = (message["content"] for message in conversation.messages)
    tokens, end = tokenizer.encode("".join([*prompt, completion])), _end_token(tokenizer._end_id)
    tokens += [] if tokens[-1:] == [end] else [end]
    start = max(in_common(tokenizer.encode("".join(prompt)), tokens), 1)
    return np.array([tokens, [-1] * (start - 1) + tokens[start:] + [-1]], np.int32)


def tokenized(template: Template, conversation: Conversation) -> Tokenized:
    messages = [_with_arguments_for(template, message) for message in conversation.messages]
    rendering = Rendering(template, conversation._replace(messages=messages))
    if not is_former():
        _check_nothing_is_lost(rendering)
    tokens, encode = template.tokenizer._encode_chat(rendering.text)
    spans = rendering.spans()
    edges = [edge for span in spans for edge in (span.start, span.stop)]
    counts = _tokens_before(edges, rendering.text, tokens, encode)
    targets = np.full(len(tokens) + 1, -1, np.int32)  # by the position of the token itself
    for span, start, stop in zip(spans, counts[::2], counts[1::2], strict=True):
        targets[start:stop] = tokens[start:stop]
        if not span.has_an_end and not is_former():  # or the model would never learn to stop
            targets[stop] = _end_token(template.end_id)
    return np.stack([np.array(tokens, np.int32), targets[1:]])


def _end_token(token: int | None) -> int:
    if token is None:
        raise UsageError(
            "No special token ends an answer, so the model would never learn to stop. Name one "
            "as the eos_token in its tokenizer_config.json."
        )
    return token


def _with_arguments_for(template: Template, message: Message) -> Message:
    """OpenAI's files hold a call's arguments as a text of JSON, and transformers' as an object."""
    calls = []
    for call in message.get("tool_calls", ()):
        arguments = call["function"]["arguments"]
        takes_text = template.takes_arguments_as(str)
        if not isinstance(arguments, str) and takes_text and not template.takes_arguments_as(dict):
            arguments = json.dumps(arguments, ensure_ascii=False, default=str)
        elif isinstance(arguments, str) and not takes_text:
            try:
                arguments = parse_json(arguments.strip() or "{}")
            except ValueError:
                raise UsageError(f"A call's arguments are no JSON: {arguments[:80]!r}.") from None
        calls.append(call | {"function": call["function"] | {"arguments": arguments}})
    return message | {"tool_calls": calls} if calls else message


def _check_nothing_is_lost(rendering: Rendering) -> None:
    remedy = "Take a model whose template writes it, or put such a chat_template.jinja beside it."
    if (piece := rendering.left_out()) is not None:
        what = f"the {piece.field}"
        if piece.message is not None:
            role = rendering.conversation.messages[piece.message]["role"]
            what += f" of message {piece.message + 1} ({role})"
        can_be_skipped = piece.field not in ("content", "tool_calls")
        raise UsageError(
            f"The chat template leaves out {what}: {piece.text.strip()[:40]!r}. {remedy} "
            + (to_skip(piece.field) if can_be_skipped else "Or take it out of the data.")
        )
    source = str(rendering.template.tokenizer.settings["chat_template"])
    for name, value in rendering.conversation.variables.items():
        if value and not isinstance(value, bool) and name not in source:
            raise UsageError(
                f"The chat template does not read {name}. {remedy} "
                + to_skip("chat_template_kwargs")
            )


def _tokens_before(
    edges: list[int], text: str, tokens: list[int], encode: Callable[[str], list[int]]
) -> list[int]:
    """How many tokens lie wholly before each of these characters, which are in order.

    Each count is taken from the last, within a stretch of the text around the two.
    """
    edges, counts = [0, 0, *edges, len(text)], [0, 0]
    for i in range(2, len(edges) - 1):
        low, last, edge, high = edges[i - 2 : i + 2]
        around = encode(text[low:high])
        first, count = (in_common(encode(text[low:at]), around) for at in (last, edge))
        between = around[first : count + 1]
        if (
            len(between) > count - first
            and between == tokens[counts[-1] : counts[-1] + len(between)]
        ):
            counts.append(counts[-1] + count - first)
        else:
            counts.append(in_common(encode(text[:edge]), tokens))
    return counts[2:]
