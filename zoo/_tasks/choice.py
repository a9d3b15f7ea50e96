"""The list of tasks, and which of them a recipe or a checkpoint has."""

from typing import Any

from zoo._base import UsageError
from zoo._tasks.chat import Chat
from zoo._tasks.embeddings import Embeddings
from zoo._tasks.images import Images, ImagesAndTexts
from zoo._tasks.labels import Labels
from zoo._tasks.preference import Preference
from zoo._tasks.speech import Speech
from zoo._tasks.tags import Tags
from zoo._tasks.task import Given, Task
from zoo._tasks.text import Text, TextToText
from zoo.models import family_of

# The first that is chosen wins. Otherwise a model has the last that suits it.
TASKS: tuple[type[Task], ...] = (
    *(Images, ImagesAndTexts),
    *(Labels, Embeddings, Tags),
    *(Preference, Chat, Text),
    *(TextToText, Speech),
)


def task_for(given: Given, model: Any) -> type[Task]:
    """Among those that the model's family can do, if it has one."""
    family = family_of(model)
    possible = [task for task in TASKS if family is None or family.kind in task.kinds]
    chosen = (task for task in possible if task.is_chosen_by(given))
    usual = Task if family is None else [task for task in possible if task.suits(model)][-1]
    return next(chosen, usual)


def task_named(name: str) -> type[Task]:
    if name == Task.name:
        return Task
    for task in TASKS:
        if task.name == name:
            return task
    raise UsageError(f"This run has the task {name!r}, which this zoo lacks. Upgrade zoo.")
