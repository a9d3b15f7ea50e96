"""How many steps go into one dispatch, so that a signal or a progress bar never waits long."""

import math
import time
from collections.abc import Callable, Hashable
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jaxtyping import PyTree

T = TypeVar("T")

_SECONDS = 0.2  # of a dispatch


class Pace:
    """Times one step. Any count of steps runs the same program, so the clock changes no result."""

    def __init__(self) -> None:
        self.steps = 1
        self._compiled: set[Hashable] = set()
        self._is_measured = False

    def run(self, dispatch: Callable[[], T], signature: Hashable, state: PyTree) -> T:
        """`dispatch()`. It is timed if it is the first that need not compile for its batch."""
        if self._is_measured or signature not in self._compiled:
            self._compiled.add(signature)
            return dispatch()
        jax.block_until_ready(state)
        start = time.perf_counter()
        result = jax.block_until_ready(dispatch())
        steps = math.ceil(_SECONDS / (time.perf_counter() - start))
        if jax.process_count() > 1:
            steps = int(multihost_utils.broadcast_one_to_all(np.int32(steps)))
        self.steps, self._is_measured = steps, True
        return result
