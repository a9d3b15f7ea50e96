"""The training loop."""

import collections
import dataclasses
import itertools
import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from zoo._base import UsageError, warn
from zoo._checkpoint import Writer
from zoo._sharding import arrays_in
from zoo._train.feed import Chunk, batches_from, chunks
from zoo._train.identity import fingerprint_of_batches, summary_of_weights
from zoo._train.metrics import Metrics, added, check_step, for_the_user, means
from zoo._train.program import Program, batch_signature, flatten
from zoo._train.resume import resumed
from zoo._train.state import TrainState
from zoo._train.stopping import StopRequest
from zoo.data import Batches

Report = dict[str, Any]  # numbers, and perhaps a confusion matrix
Callback = Callable[[TrainState, Report], bool | None]

# The host prepares input while this many dispatches run. Without a limit JAX 0.10 deadlocks.
_IN_FLIGHT = 2


@dataclasses.dataclass
class Fit:
    """One call of `Trainer.fit`."""

    program: Program
    arrays: list[Array]
    batches: Iterable[PyTree]
    evaluate: Callable[[TrainState], Report] | None
    eval_every: int | None
    checkpoint_every: int | None
    checkpoint_seconds: float | None
    callbacks: Sequence[Callback]
    progress: Callable[[int, float], None] | None
    on_step: Callable[[int, dict[str, float]], None] | None
    score: Callable[[Report], float] | None

    def __post_init__(self) -> None:
        self.first = self.step = self.reported = int(self.state.step)
        self.position = 0  # batches taken
        self.sums: dict[str, float] = {}
        self.pending: collections.deque[tuple[int, int, Metrics, Any]] = collections.deque()
        self.writer: Writer | None = None
        self.identity: dict[str, Any] = {}
        self.stop, self.signal = StopRequest(), 0
        self.saved_at, self.time_is_up = time.monotonic(), False

    @property
    def state(self) -> TrainState:
        return self.program.unflatten(self.arrays)

    def resume(self, writer: Writer, eval_batches: Iterable[PyTree] | None, own_run: bool) -> None:
        """Goes on from the newest checkpoint. With `own_run`, the caller knows whose that is."""
        self.writer = writer
        mine = {
            "first": self.first,
            "order": self.batches.order if isinstance(self.batches, Batches) else None,
            "start": summary_of_weights(self.state.model),
            "data": fingerprint_of_batches(self.batches),
            "scored_on": None if self.score is None else fingerprint_of_batches(eval_batches),
        }
        found = resumed(writer, self.state, self.program.mesh, mine, own_run)
        self.identity, self.position = found.identity, found.position
        self.sums, self.reported = found.sums, found.reported
        if found.state is None:
            return
        arrays = flatten(found.state)[0]
        if self.program.donate:
            kept = {id(x) for x in arrays}
            for x in self.arrays:
                if id(x) not in kept:
                    x.delete()  # the caller's reference would keep a second state in memory
        self.arrays, self.step = self.program.place(arrays), int(found.state.step)

    def run(self, steps: int | None) -> None:
        start, left = self.step, None if steps is None else max(self.first + steps - self.step, 0)
        for chunk in chunks(
            itertools.islice(batches_from(self.batches, self.position, self.program.mesh), left),
            self.program.mesh,
            self._capacity,
            lambda taken: self._ends_a_dispatch(start + taken),
        ):
            if self.time_is_up:  # only now, since the last step's save must be the closing one
                self._save(by_clock=True)
            self._dispatch(chunk)
            report, save = self._due(self.step)
            done = report and self._report()
            if report or save or self.signal:
                self._save()
            if self.signal:
                raise self.stop.exit_for(self.signal)
            if done:
                return
        if self.step > self.reported:
            self._report()
            self._save(exhausted=left is None or self.step - start < left)
        if self.signal:
            raise self.stop.exit_for(self.signal)
        if (taken := self.step - self.first) < (1 if steps is None else steps):
            message = (
                f"The batches ran out after {taken} steps. An iterator can be used only once; "
                "zoo.data.batches(..., epochs=None) never ends."
            )
            if not taken:
                raise UsageError(message)
            warn(message, stacklevel=3)

    def _capacity(self, batch: PyTree) -> int:
        self.program.prepare_for(self.arrays, batch)
        return self.program.capacity(batch)

    def _ends_a_dispatch(self, step: int) -> bool:
        return step - self.step >= self.program.pace.steps or any(self._due(step))

    def _due(self, step: int) -> list[bool]:
        return [
            bool(every and step % every == 0) for every in (self.eval_every, self.checkpoint_every)
        ]

    def _dispatch(self, chunk: Chunk) -> None:
        def send() -> tuple[list[Array], Metrics]:
            with jax.set_mesh(self.program.mesh):
                if chunk.stacked:
                    return self.program.many(self.arrays, chunk.data, np.int32(chunk.steps))
                return self.program.one(self.arrays, chunk.data)

        if chunk.stacked:
            signature = batch_signature(chunk.data)
            self.arrays, metrics = self.program.pace.run(send, signature, self.arrays)
        else:
            self.arrays, metrics = send()
        vote = None
        if self.writer is not None:
            vote = self.stop.poll(self.program.mesh, self._wants_to_save(self.writer))
        self.pending.append((self.step, chunk.steps, metrics, vote))
        self.step += chunk.steps
        self.position += chunk.steps
        self._collect(keep=_IN_FLIGHT)

    def _wants_to_save(self, writer: Writer) -> bool:
        """By the clock, but never so that training waits for the write before."""
        if self.checkpoint_seconds is None or jax.process_index() != 0 or writer.is_busy:
            return False
        return time.monotonic() - self.saved_at >= self.checkpoint_seconds

    def _collect(self, keep: int) -> None:
        while len(self.pending) > keep:
            before, steps, metrics, vote = self.pending.popleft()
            values = {k: np.asarray(v, np.float64).reshape(-1)[:steps] for k, v in metrics.items()}
            recent: dict[str, float] = {}
            for i in range(steps):  # in order, so that no sum depends on how steps were grouped
                of_step = {name: float(x[i]) for name, x in values.items()}
                check_step(of_step, before + i + 1)
                if self.on_step is not None:
                    self.stop.tell(self.on_step, before + i + 1, for_the_user(of_step))
                self.sums = added(self.sums, of_step, before + i - self.reported)
                recent = added(recent, of_step, i)
            if self.progress is not None:
                self.stop.tell(self.progress, before + steps, means(recent, steps)["loss"])
            if vote is not None:
                signal, time_is_up = vote()
                self.signal, self.time_is_up = self.signal or signal, self.time_is_up or time_is_up

    def _report(self) -> bool:
        """Evaluates and calls back. True if a callback asks to stop."""
        self._collect(keep=0)
        count = self.step - self.reported
        report: Report = {"step": self.step}
        report |= {f"train_{name}": mean for name, mean in means(self.sums, count).items()}
        if self.evaluate is not None:
            report |= {f"eval_{name}": value for name, value in self.evaluate(self.state).items()}
        self.reported, self.sums = self.step, {}
        if self.score is not None and self.writer is not None:
            self.writer.note_score(self.step, float(self.score(report)))
        answers = [self.stop.tell(callback, self.state, report) for callback in self.callbacks]
        return any(map(_is_true, answers))

    def _save(self, exhausted: bool = False, by_clock: bool = False) -> None:
        if self.writer is None:
            return
        self._collect(keep=0)  # so that no state after a non-finite loss is saved
        trained, _ = self.program.partition(self.state.model)
        if _any_nan(arrays_in(trained)):
            raise FloatingPointError(
                f"The weights are NaN after step {self.step}, and are not saved. The loss was "
                "finite, so look for a gradient that is not, such as that of a norm at 0."
            )
        exhausted |= isinstance(self.batches, Batches) and self.position == self.batches.steps
        progress: dict[str, Any] = {
            "position": self.position,
            "exhausted": exhausted,
            "by_clock": by_clock,
        }
        progress |= {"sums": dict(self.sums), "reported": self.reported}
        self.writer.save(self.state, progress | self.identity)
        self.saved_at, self.time_is_up = time.monotonic(), False


@jax.jit
def _any_nan(arrays: list[Array]) -> Array:
    return jnp.stack([jnp.isnan(x).any() for x in arrays]).any()


def _is_true(answer: Any) -> bool:
    """True as Python, NumPy or JAX spell it. What else a callback happens to return is not."""
    is_boolean = isinstance(answer, bool) or (eqx.is_array(answer) and answer.dtype == bool)
    return is_boolean and bool(answer)
