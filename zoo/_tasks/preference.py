"""A language model that was taught which of two answers is the better."""

from zoo._tasks.chat import Chat
from zoo._tasks.task import Given
from zoo._train import Report
from zoo.data import Preferences


class Preference(Chat):
    name = "preference"

    @classmethod
    def is_chosen_by(cls, given: Given) -> bool:
        return given.tokenizer is not None and isinstance(given.source, Preferences)

    def score(self, report: Report) -> float:
        """Before training, rounding alone decides the accuracy."""
        return -report["eval_loss"]
