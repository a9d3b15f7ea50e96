"""A language model that was taught conversations."""

import dataclasses
from typing import Any

from zoo._base import with_fields
from zoo._tasks.task import Given
from zoo._tasks.text import Text
from zoo.data import Conversations, end_of_answer


class Chat(Text):
    name, does = "chat", "answers messages"

    @classmethod
    def is_chosen_by(cls, given: Given) -> bool:
        return given.tokenizer is not None and isinstance(given.source, Conversations)

    def for_export(self, model: Any) -> Any:
        """Its base may not list the token with which its template, and now it, ends an answer."""
        has_template = self.tokenizer.settings.get("chat_template")
        token = end_of_answer(self.tokenizer) if has_template else self.tokenizer._end_id
        if token is None or "eos_id" not in vars(getattr(model, "config", model)):
            return model
        listed = model.config.eos_id
        stops = (listed,) if isinstance(listed, int) else tuple(listed or ())
        if token in stops:
            return model
        return with_fields(model, config=dataclasses.replace(model.config, eos_id=(*stops, token)))
