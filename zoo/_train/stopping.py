"""Stopping between steps, on every host at once."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_any = jax.jit(jnp.max)


class StopRequest:
    """Notes SIGTERM and Ctrl-C for the loop to act on. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.signal = 0

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = {
            number: signal.signal(number, self._note) for number in (signal.SIGTERM, signal.SIGINT)
        }
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number

    def poll(self, mesh: Mesh) -> Callable[[], int]:
        """A function that gives the signal, if any.

        Hosts must stop at the same step, so they vote. The vote is queued behind the step, and
        read with its metrics.
        """
        if jax.process_count() == 1:
            return lambda: self.signal
        spread, mine = (
            NamedSharding(mesh, PartitionSpec(mesh.axis_names)),
            np.array([self.signal], "i4"),
        )
        with jax.set_mesh(mesh):
            return _any(jax.make_array_from_callback((mesh.size,), spread, lambda _: mine)).item


def exit_for(number: int) -> BaseException:
    return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
