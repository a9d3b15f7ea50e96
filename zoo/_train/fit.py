"""The training loop."""

import collections
import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from zoo._checkpoint.folder import steps_in
from zoo._checkpoint.load import newest_intact
from zoo._checkpoint.manifest import Manifest, named_arrays
from zoo._checkpoint.save import Writer
from zoo._errors import UsageError, changes, warn
from zoo._sharding.layout import arrays_in
from zoo._train.feed import Chunk, batches_from, chunks
from zoo._train.identity import fingerprint_of_batches, same_weights, sample_of_weights
from zoo._train.program import Program, flatten
from zoo._train.state import TrainState
from zoo._train.step import GRADIENT_NORM, Metrics
from zoo._train.stopping import StopRequest, exit_for
from zoo.data._batches import Batches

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
    callbacks: Sequence[Callback]
    progress: Callable[[int, float], None] | None
    on_step: Callable[[int, dict[str, float]], None] | None
    score: Callable[[Report], float] | None

    def __post_init__(self) -> None:
        self.origin = self.first = self.step = self.reported = int(self.state.step)
        self.position = 0  # batches taken
        self.sums: dict[str, float] = {}
        self.pending: collections.deque[tuple[int, int, Metrics, Any]] = collections.deque()
        self.writer: Writer | None = None
        self.identity: dict[str, Any] = {}
        self.stop, self.signal = StopRequest(), 0

    @property
    def state(self) -> TrainState:
        return self.program.unflatten(self.arrays)

    @property
    def _order(self) -> dict[str, Any] | None:
        return self.batches.order if isinstance(self.batches, Batches) else None

    def resume(self, writer: Writer, eval_batches: Iterable[PyTree] | None) -> None:
        """Goes on from the newest checkpoint, unless the state is already past it."""
        self.writer, order = writer, self._order
        self.identity = {
            "initial": sample_of_weights(self.state.model),
            "data": fingerprint_of_batches(self.batches),
            "scored_on": None if self.score is None else fingerprint_of_batches(eval_batches),
        }
        if not (steps := steps_in(writer.directory)) or steps[-1] < self.step:
            return
        if steps[-1] == self.step:
            # The caller holds that very state. Unless these are the batches it stopped in the
            # middle of, they are new ones.
            saved = Manifest.read(writer.directory / str(self.step)).progress
            if (
                order
                and saved.get("order") == order
                and self._same_data(saved)
                and not saved["exhausted"]
            ):
                self.position, self.sums, self.reported = (
                    saved["position"],
                    saved["sums"],
                    saved["reported"],
                )
                self.origin = saved.get("first", self.first)
                self.identity["initial"] = saved.get("initial")
            return
        own = named_arrays(self.state)  # what a checkpoint leaves to the base model is among these
        state, manifest = newest_intact(
            writer.directory, steps, self.state, self.program.mesh, lambda _: own
        )
        saved = manifest.progress
        if order and saved.get("order") not in (None, order):
            raise UsageError(
                f"{writer.directory} was trained on other batches: {changes(saved['order'], order)}"
                ". Resume with the same data, or start a new directory; zoo.load_checkpoint can "
                "carry the weights over."
            )
        if saved.get("first", self.first) > self.first:
            raise UsageError(
                f"The newest checkpoint in {writer.directory} is from a later call of fit, which "
                f"began at step {saved['first']}; this one begins at {self.first}. Give each call "
                "its own checkpoint_dir, or make one call with zoo.data.batches(..., epochs=n)."
            )
        self._check_identity(saved, writer.directory)
        if writer.scores and _differ(saved.get("scored_on"), self.identity["scored_on"]):
            raise UsageError(
                f"The evaluation data has changed since {writer.directory} was started, so new "
                "scores cannot be compared with the old. Put it back as it was; or delete "
                "scores.json there, and the best checkpoint is chosen among later ones."
            )
        writer.set_aside_after(manifest.step)
        if self.program.donate:
            kept = {id(x) for x in flatten(state)[0]}
            for x in self.arrays:
                if id(x) not in kept:
                    x.delete()  # the caller's reference would keep a second state in memory
        self.arrays, self.step = self.program.place(flatten(state)[0]), manifest.step
        self.position = saved.get("position", max(self.step - self.first, 0))
        self.sums, self.reported = saved.get("sums", {}), saved.get("reported", self.step)

    def _same_data(self, saved: dict[str, Any]) -> bool:
        return not _differ(saved.get("data"), self.identity["data"])

    def _check_identity(self, saved: dict[str, Any], directory: Path) -> None:
        if not self._same_data(saved):
            raise UsageError(
                f"The data has changed since {directory} was started: its examples are not the "
                "same. Resume with the data as it was, or start a new directory; "
                "zoo.load_checkpoint can carry the weights over."
            )
        initial, same_start = saved.get("initial"), saved.get("first") == self.first
        if initial and same_start and not same_weights(initial, self.identity["initial"]):
            warn(
                f"{directory} holds a run that began from other initial weights. fit goes on with "
                "that run, and not with the model that it was given. To train this model, give it "
                "a checkpoint_dir of its own.",
                stacklevel=4,
            )
        self.identity["initial"] = initial

    def run(self, steps: int | None) -> None:
        start, left = self.step, None if steps is None else max(self.first + steps - self.step, 0)
        for chunk in chunks(
            itertools.islice(batches_from(self.batches, self.position, self.program.mesh), left),
            self.program.mesh,
            lambda batch: self.program.capacity(self.arrays, batch),
            lambda taken: any(self._due(start + taken)),
        ):
            self._dispatch(chunk)
            report, save = self._due(self.step)
            done = report and self._report()
            if report or save or self.signal:
                self._save()
            if self.signal:
                raise exit_for(self.signal)
            if done:
                return
        if self.step > self.reported:
            self._report()
            self._save(exhausted=left is None or self.step - start < left)
        if self.signal:
            raise exit_for(self.signal)
        if self.step - self.first < (1 if steps is None else steps):
            warn(
                f"The batches ran out after {self.step - self.first} steps. An iterator can be "
                "used only once; zoo.data.batches(..., epochs=None) never ends.",
                stacklevel=3,
            )

    def _due(self, step: int) -> list[bool]:
        return [
            bool(every and step % every == 0) for every in (self.eval_every, self.checkpoint_every)
        ]

    def _dispatch(self, chunk: Chunk) -> None:
        with jax.set_mesh(self.program.mesh):
            if chunk.stacked:
                count = np.int32(chunk.steps)
                self.arrays, metrics = self.program.many(self.arrays, chunk.data, count)
            else:
                self.arrays, metrics = self.program.one(self.arrays, chunk.data)
        vote = self.stop.poll(self.program.mesh) if self.writer else int
        self.pending.append((self.step, chunk.steps, metrics, vote))
        self.step += chunk.steps
        self.position += chunk.steps
        self._collect(keep=_IN_FLIGHT)

    def _collect(self, keep: int) -> None:
        while len(self.pending) > keep:
            before, steps, metrics, vote = self.pending.popleft()
            values = {k: np.asarray(v, np.float64).reshape(-1)[:steps] for k, v in metrics.items()}
            if (bad := np.flatnonzero(~np.isfinite(values["loss"]))).size:
                raise FloatingPointError(
                    f"The loss is {values['loss'][bad[0]]} at step {before + bad[0] + 1}. "
                    "Lower the learning rate, clip the gradients, or look in that batch for "
                    "non-finite values and for labels or tokens out of range."
                )
            if self.on_step is not None:
                for i in range(steps):
                    self.on_step(before + i + 1, {k: float(v[i]) for k, v in values.items()})
            values.pop(GRADIENT_NORM, None)
            for name, value in values.items():  # added in order, however the steps were grouped
                self.sums[name] = float(np.cumsum([self.sums.get(name, 0), *value])[-1])
            if self.progress is not None:
                self.progress(before + steps, float(values["loss"].mean()))
            self.signal = self.signal or vote()

    def _report(self) -> bool:
        """Evaluates and calls back. True if a callback asks to stop."""
        self._collect(keep=0)
        count = self.step - self.reported
        report: Report = {"step": self.step}
        report |= {f"train_{name}": total / count for name, total in sorted(self.sums.items())}
        if self.evaluate is not None:
            report |= {f"eval_{name}": value for name, value in self.evaluate(self.state).items()}
        self.reported, self.sums = self.step, {}
        if self.score is not None and self.writer is not None:
            self.writer.note_score(self.step, float(self.score(report)))
        answers = [callback(self.state, report) for callback in self.callbacks]
        return any(map(_is_true, answers))

    def _save(self, exhausted: bool = False) -> None:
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
        progress = {
            "first": self.origin,
            "position": self.position,
            "order": self._order,
        }
        progress |= {"exhausted": exhausted, "sums": dict(self.sums), "reported": self.reported}
        self.writer.save(self.state, progress | self.identity)


def _differ(fingerprint: int | None, other: int | None) -> bool:
    return None not in (fingerprint, other) and fingerprint != other


@jax.jit
def _any_nan(arrays: list[Array]) -> Array:
    return jnp.stack([jnp.isnan(x).any() for x in arrays]).any()


def _is_true(answer: Any) -> bool:
    """True as Python, NumPy or JAX spell it. What else a callback happens to return is not."""
    is_boolean = isinstance(answer, bool) or (eqx.is_array(answer) and answer.dtype == bool)
    return is_boolean and bool(answer)
