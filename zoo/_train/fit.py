"""The training loop."""

import collections
import dataclasses
import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence

import jax
import numpy as np
from jaxtyping import Array, PyTree

from zoo._train.feed import Chunk, chunks
from zoo._train.program import Program
from zoo._train.state import TrainState
from zoo._train.step import Metrics

Report = dict[str, float]
Callback = Callable[[TrainState, Report], bool | None]

# The host prepares input while this many dispatches run. Without a limit JAX 0.10 deadlocks.
_IN_FLIGHT = 2


@dataclasses.dataclass
class Fit:
    """One call of `Trainer.fit`."""

    program: Program
    arrays: list[Array]
    evaluate: Callable[[TrainState], Report] | None
    eval_every: int | None
    callbacks: Sequence[Callback]
    progress: Callable[[int, float], None] | None

    def __post_init__(self) -> None:
        self.step = self.reported = int(self.state.step)
        self.pending: collections.deque[tuple[int, int, Metrics]] = collections.deque()
        self.sums: collections.Counter[str] = collections.Counter()

    @property
    def state(self) -> TrainState:
        return self.program.unflatten(self.arrays)

    def run(self, batches: Iterable[PyTree], steps: int | None) -> None:
        first = self.step
        for chunk in chunks(
            itertools.islice(batches, steps),
            self.program.mesh,
            lambda batch: self.program.capacity(self.arrays, batch),
            lambda taken: self._is_due(first + taken),
        ):
            self._dispatch(chunk)
            if self._is_due(self.step) and self._report():
                return
        if self.step > self.reported:
            self._report()
        if self.step - first < (1 if steps is None else steps):
            warnings.warn(
                f"The batches ran out after {self.step - first} steps. An iterator can be used "
                "only once; zoo.data.batches(..., epochs=None) never ends.",
                stacklevel=3,
            )

    def _is_due(self, step: int) -> bool:
        return self.eval_every is not None and step % self.eval_every == 0

    def _dispatch(self, chunk: Chunk) -> None:
        with jax.set_mesh(self.program.mesh):
            if chunk.stacked:
                count = np.int32(chunk.steps)
                self.arrays, metrics = self.program.many(self.arrays, chunk.data, count)
            else:
                self.arrays, metrics = self.program.one(self.arrays, chunk.data)
        self.pending.append((self.step, chunk.steps, metrics))
        self.step += chunk.steps
        self._collect(keep=_IN_FLIGHT)

    def _collect(self, keep: int) -> None:
        while len(self.pending) > keep:
            before, steps, metrics = self.pending.popleft()
            values = {k: np.asarray(v, np.float64).reshape(-1)[:steps] for k, v in metrics.items()}
            if (bad := np.flatnonzero(~np.isfinite(values["loss"]))).size:
                raise FloatingPointError(
                    f"The loss is {values['loss'][bad[0]]} at step {before + bad[0] + 1}. "
                    "Lower the learning rate, clip the gradients, or look for non-finite values "
                    "in that batch."
                )
            self.sums.update({name: value.sum() for name, value in values.items()})
            if self.progress is not None:
                self.progress(before + steps, float(values["loss"].mean()))

    def _report(self) -> bool:
        """Evaluates and calls back. True if a callback asks to stop."""
        self._collect(keep=0)
        count = self.step - self.reported
        report: Report = {"step": self.step}
        report |= {f"train_{name}": float(total / count) for name, total in self.sums.items()}
        if self.evaluate is not None:
            report |= {f"eval_{name}": value for name, value in self.evaluate(self.state).items()}
        self.reported = self.step
        self.sums.clear()
        answers = [callback(self.state, report) for callback in self.callbacks]
        return any(answer is True for answer in answers)
