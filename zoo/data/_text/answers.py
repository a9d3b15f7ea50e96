"""Finding the assistant's answers in what a chat template renders."""

import collections
import functools
import json
import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from zoo._base import UsageError
from zoo.data._former import is_former
from zoo.data._text.chat_template import MARK, Messages
from zoo.data._text.messages import REASONING, Message
from zoo.data._text.shapes import Conversation
from zoo.data._text.tokenizer import Tokenizer
from zoo.data._text.tracing import Piece, Place, Tagger, untagged

_QUESTION = {"role": "user", "content": MARK}


class Span(NamedTuple):
    """The characters that the assistant would generate."""

    start: int
    stop: int
    has_an_end: bool  # whether a special token ends them


def end_of_answer(tokenizer: Tokenizer) -> int | None:
    """The special token that the template puts after an answer, or else the tokenizer's own."""
    messages = [{"role": "user", "content": "?"}, {"role": "assistant", "content": MARK}]
    parts = tokenizer._render(messages, False).split(MARK)
    if len(parts) != 2:
        raise _not_written_once()
    ending = _any_of(tokenizer.special_tokens).match(parts[1].lstrip())
    return tokenizer._end_id if ending is None else tokenizer.special_tokens[ending[0]]


def _not_written_once() -> UsageError:
    return UsageError("The chat template does not write each of the assistant's answers once.")


def _any_of(texts: Iterable[str], before: str = "") -> re.Pattern[str]:
    longest_first = sorted(filter(None, texts), key=len, reverse=True)
    return re.compile(f"{before}(?:{'|'.join(map(re.escape, longest_first)) or '(?!)'})")


class Template:
    """What is the same for all of a tokenizer's conversations."""

    def __init__(self, tokenizer: Tokenizer):
        self.tokenizer, self.end_id = tokenizer, end_of_answer(tokenizer)
        special = tokenizer.special_tokens
        self.ending = _any_of(special, before=r"\s*")
        self.stops = _any_of(x for x in special if special[x] in (self.end_id, tokenizer._end_id))
        self._leads: dict[str, tuple[str, ...]] = {}
        self._takes: dict[type, bool] = {}

    def render(self, messages: Messages, variables: dict[str, Any], prompts: bool = False) -> str:
        return self.tokenizer._render(messages, prompts, **variables)

    def leads(self, variables: dict[str, Any]) -> tuple[str, ...]:
        """What a prompt has after its question; and the end of that, which opens the answer."""
        options = {name: x for name, x in variables.items() if name not in ("tools", "documents")}
        if (key := json.dumps(options, default=str)) not in self._leads:
            closed, prompt = (self.render([_QUESTION], options, x) for x in (False, True))
            opening = prompt[in_common(closed, prompt) :]
            leads = (prompt.rpartition(MARK)[2], opening) if opening else ()
            self._leads[key] = tuple(lead for lead in leads if lead.strip())
        return self._leads[key]

    def takes_arguments_as(self, kind: type) -> bool:
        """Given a call's JSON as a text, most templates quote it a second time. A few need that."""
        if kind not in self._takes:
            text = json.dumps({MARK: "x"}, ensure_ascii=False)
            function = {"name": "f", "arguments": text if kind is str else json.loads(text)}
            call = {"type": "function", "id": "a" * 9, "function": function}
            answer = {"role": "assistant", "content": "", "tool_calls": [call]}
            try:
                rendered = self.render([{"role": "user", "content": "?"}, answer], {})
            except UsageError:
                rendered = ""
            self._takes[kind] = (text if kind is str else MARK) in rendered
        return self._takes[kind]


class Rendering:
    """A conversation as its template writes it. It takes a few renderings, however long it is."""

    def __init__(self, template: Template, conversation: Conversation):
        self.template, self.conversation = template, conversation
        messages, tagger = conversation.messages, Tagger()
        self.text = template.render(messages, conversation.variables)
        self.tagged = [tagger.message(message, i) for i, message in enumerate(messages)]
        self.variables, self.pieces = tagger.variables(conversation.variables), tagger.pieces
        text, self.places = untagged(template.render(self.tagged, self.variables))
        if text != self.text:
            raise UsageError(
                "The chat template writes what follows a text differently each time, so the "
                "answers cannot be found. Put another chat_template.jinja into the model's folder."
            )
        self.places_of = collections.defaultdict(list)  # indices into `places`, by message
        for at, place in enumerate(self.places):
            self.places_of[self.pieces[place.number].message].append(at)

    def left_out(self) -> Piece | None:
        """A text that is not written, unless it is what the template drops from earlier answers."""
        messages, written = self.conversation.messages, {place.number for place in self.places}
        dropped_later: set[str] = set()
        for number, piece in enumerate(self.pieces):
            if number in written:
                continue
            index = piece.message
            if index is None or messages[index]["role"] != "assistant" or not self.places_of[index]:
                return piece
            if index == len(messages) - 1 or piece.field not in dropped_later:
                as_last = self.template.render(self.tagged[: index + 1], self.variables)
                if number not in {place.number for place in untagged(as_last)[1]}:
                    return piece
                dropped_later.add(piece.field)
        return None

    def spans(self) -> list[Span]:
        spans: list[Span] = []
        for index in self.conversation.answers:
            own = self._first_places(index)
            start = max(self._start(index, own[0]), spans[-1].stop if spans else 0)
            spans.append(Span(start, *self._stop(index, own[-1])))
        return spans

    def _first_places(self, index: int) -> list[int]:
        """A tool's result may repeat the name of its call. Nothing else may come twice."""
        first: dict[int, int] = {}
        for at in self.places_of[index]:
            number = self.places[at].number
            if first.setdefault(number, at) != at and self.pieces[number].field != "tool_calls":
                raise _not_written_once()
        if not first:
            raise _not_written_once()
        return list(first.values())

    def _start(self, index: int, first: int) -> int:
        """Where a prompt would end; or else where the answer's text could begin."""
        low, high = _end_before(self.places, first), self.places[first].end
        for lead in self.template.leads(self.conversation.variables) if index else ():
            if (at := self.text.find(lead, low, high)) >= 0:
                return at + len(lead)
        return low + in_common(self.text[low:high], self._before_answers[index])

    @functools.cached_property
    def _before_answers(self) -> dict[int, str]:
        """What the template writes between each answer and the text before it."""
        tagger, answers = Tagger(), set(self.conversation.answers)
        variables = tagger.variables(self.conversation.variables)
        messages = [
            tagger.message(_emptied(message) if index in answers else message, index)
            for index, message in enumerate(self.conversation.messages)
        ]
        text, places = untagged(self.template.render(messages, variables))
        found: dict[Any, str] = collections.defaultdict(str)
        for at, place in enumerate(places):
            if (piece := tagger.pieces[place.number]).field == "content":
                found[piece.message] = text[_end_before(places, at) : place.end]
        return found

    def _stop(self, index: int, last: int) -> tuple[int, bool]:
        """And whether a special token stands before it."""
        message, low = self.conversation.messages[index], self.places[last].end
        later = map(self.places.__getitem__, range(last + 1, len(self.places)))
        others = (place.end for place in later if self.pieces[place.number].message != index)
        high = next(others, len(self.text))
        template, has_calls = self.template, bool(message.get("tool_calls"))
        found = None if has_calls else template.ending.match(self.text, low)
        if not is_former():  # the end of the turn may follow a token that only ends the text
            at, search = (
                (found.end(), template.stops.match) if found else (low, template.stops.search)
            )
            found = search(self.text, at, high) or found
        if not found and has_calls:
            found = self._end_of_calls.search(self.text, low, high)
            found = found or template.ending.search(self.text, low, high)
            if not found and high < len(self.text):
                raise UsageError("The chat template ends a tool call with no special token.")
        if found:
            return found.end(), True
        if has_calls:
            return len(self.text.rstrip()), False
        spaces = message["content"][len(message["content"].rstrip()) :]
        return low + in_common(spaces, self.text[low:high]), False

    @functools.cached_property
    def _end_of_calls(self) -> re.Pattern[str]:
        """Some templates have a token of their own for that."""
        messages, variables = self.conversation.messages, self.conversation.variables
        index = next(i for i, message in enumerate(messages) if message.get("tool_calls"))
        text = self.template.render(messages[: index + 1], variables).rstrip()
        return _any_of(filter(text.endswith, self.template.tokenizer.special_tokens))


def _emptied(message: Message) -> Message:
    said = () if is_former() else ("tool_calls", *REASONING)
    return {name: x for name, x in message.items() if name not in said} | {"content": ""}


def _end_before(places: list[Place], at: int) -> int:
    return places[at - 1].end if at else 0


def in_common(first: Sequence[Any], second: Sequence[Any]) -> int:
    """The length of the start that both have."""
    pairs = enumerate(zip(first, second, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(first), len(second)))
