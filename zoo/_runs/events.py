"""What TensorBoard reads: event files, and a profile."""

import contextlib
import os
import tempfile
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from zoo._base import files_in, in_bucket, scratch, upload
from zoo._train import Report

_POINTS = 1000  # of a curve; a longer run logs only every so many steps
_PROFILED_STEPS = 10
_BLOCK = 4096  # steps whose learning rates are computed at once


class Events:
    """Only the first host writes. For a bucket, files are uploaded with each report."""

    def __init__(
        self, folder: Path, first: int, total: int | None, batch_size: int | None, rate: Any
    ):
        from tensorboardX.event_file_writer import EventsWriter
        from tensorboardX.proto.event_pb2 import Event, SessionLog

        self._folder, self._first, self._batch_size, self._rate = folder, first, batch_size, rate
        self._every = 10 if total is None else max(total // _POINTS, 1)
        self._rates: dict[int, np.ndarray] = {}
        self._timed: tuple[int, float] | None = None  # a step, and when its result came
        self._last, self._profiling = first, False
        self._local = folder
        if in_bucket(folder) or jax.process_index() != 0:
            self._local = Path(tempfile.mkdtemp(dir=scratch().name))
        self._local.mkdir(parents=True, exist_ok=True)
        # Not its SummaryWriter, whose thread dies on a full disk, after which every call blocks.
        self._writer = EventsWriter(str(self._local / "events"), f".{os.getpid()}.{first}")
        # This hides what a killed run logged after its last checkpoint.
        start = SessionLog(status=SessionLog.START)
        self._writer.write_event(Event(wall_time=time.time(), step=first + 1, session_log=start))

    def on_step(self, step: int, metrics: Mapping[str, float]) -> None:
        self._last = step
        if self._profiling and step >= self._first + _PROFILED_STEPS:
            self._stop_profiling()
        if self._timed is None:  # the first step also compiles
            self._timed = (step, time.monotonic())
        elif time.monotonic() - self._timed[1] > 2:
            self._write_throughput()
        if step % self._every == 0:
            values = {f"train/{name.replace(' ', '_')}": x for name, x in metrics.items()}
            if self._rate is not None:
                values["train/learning_rate"] = self.learning_rate(step)
            self._write(step, values)

    def on_report(self, report: Report) -> None:
        evaluated = {k: x for k, x in report.items() if k.startswith("eval_") and not np.ndim(x)}
        self._write(report["step"], {k.replace("_", "/", 1): x for k, x in evaluated.items()})
        self._write_throughput()
        self._flush()

    def learning_rate(self, step: int) -> float:
        """That of the step with this number, counting from 1."""
        if not callable(self._rate):
            return float(self._rate)
        block, at = divmod(step - 1, _BLOCK)
        if block not in self._rates:
            counts = np.arange(block * _BLOCK, (block + 1) * _BLOCK)
            rates = jax.jit(jax.vmap(lambda count: jnp.asarray(self._rate(count))))(counts)
            self._rates = {block: np.asarray(rates)}
        return float(self._rates[block][at])

    @contextlib.contextmanager
    def recording(self, profile: bool) -> Iterator[None]:
        if profile and jax.process_index() == 0:
            options = jax.profiler.ProfileOptions()
            options.python_tracer_level = 0  # tracing a model makes millions of calls
            jax.profiler.start_trace(self._local, profiler_options=options)
            self._profiling = True
        try:
            yield
        finally:
            if self._profiling:
                self._stop_profiling()
            with contextlib.suppress(OSError):  # it must not hide why the run stopped
                self._flush()
                self._writer.close()

    def _stop_profiling(self) -> None:
        self._profiling = False
        jax.profiler.stop_trace()

    def _write_throughput(self) -> None:
        if self._timed is None or self._last == self._timed[0]:
            return
        speed = (self._last - self._timed[0]) / (time.monotonic() - self._timed[1])
        values = {"throughput/steps_per_second": speed}
        if self._batch_size is not None:
            values["throughput/examples_per_second"] = speed * self._batch_size
        self._write(self._last, values)
        self._writer.flush()
        self._timed = (self._last, time.monotonic())

    def _write(self, step: int, values: Mapping[str, float]) -> None:
        from tensorboardX.proto.event_pb2 import Event
        from tensorboardX.summary import scalar

        for tag, value in values.items():
            event = Event(wall_time=time.time(), step=step, summary=scalar(tag, value))
            self._writer.write_event(event)

    def _flush(self) -> None:
        self._writer.flush()
        if in_bucket(self._folder) and jax.process_index() == 0:
            for file in files_in(self._local):
                upload(file, self._folder / file.relative_to(self._local).as_posix())
