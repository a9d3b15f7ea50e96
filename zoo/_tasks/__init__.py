"""One class a task: what it stores in a run, and how it evaluates, predicts and exports."""

from zoo._tasks.choice import task_for, task_named
from zoo._tasks.embeddings import Embeddings
from zoo._tasks.task import Given, Loaded, Task, given_in
