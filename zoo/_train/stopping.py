"""Stopping between steps, on every host at once."""

import contextlib
import errno
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

_highest = jax.jit(lambda votes: votes.max(0))


class StopRequest:
    """Notes SIGTERM, SIGHUP and Ctrl-C for the loop to act on. A second Ctrl-C acts at once."""

    def __init__(self) -> None:
        self.signal = 0
        self._is_listening = False
        self._lost_output: OSError | None = None

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        numbers = [signal.SIGTERM, signal.SIGINT]
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            numbers.append(signal.SIGHUP)
        before = {number: signal.signal(number, self._note) for number in numbers}
        self._is_listening = True
        try:
            yield
        finally:
            for number, handler in before.items():
                signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def _note(self, number: int, _: FrameType | None) -> None:
        if self.signal and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.signal = number

    def tell(self, callback: Callable[..., Any], *arguments: Any) -> Any:
        """Calls it. If it prints to a closed terminal or pipe, that error waits for a save."""
        try:
            return callback(*arguments)
        except OSError as error:
            if not self._is_listening or error.errno not in (errno.EIO, errno.EPIPE):
                raise
            self._lost_output = self._lost_output or error
            return None

    def poll(self, mesh: Mesh, wants_to_save: bool) -> Callable[[], tuple[int, bool]]:
        """A function that gives the signal, if any, and whether to save.

        Hosts must stop and save at the same step, so they vote. The vote is queued behind the
        step, and read with its metrics.
        """
        if jax.process_count() == 1:
            return lambda: (self._reason, wants_to_save)
        spread = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
        mine = np.array([[self._reason, wants_to_save]], np.int32)
        with jax.set_mesh(mesh):
            votes = _highest(jax.make_array_from_callback((mesh.size, 2), spread, lambda _: mine))

        def result() -> tuple[int, bool]:
            reason, save = np.asarray(votes)
            return int(reason), bool(save)

        return result

    @property
    def _reason(self) -> int:
        return self.signal or (signal.SIGHUP if self._lost_output else 0)

    def exit_for(self, number: int) -> BaseException:
        if self._lost_output is not None and not self.signal:
            return self._lost_output
        return KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)

    def raise_lost_output(self) -> None:
        """If that happened after the last vote."""
        if self._lost_output is not None:
            raise self.exit_for(self._reason)
