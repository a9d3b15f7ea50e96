"""What a check gives back, and what it raises."""

import dataclasses
from typing import Literal

from jax.sharding import Mesh

Direction = Literal["forward", "backward", "update"]


@dataclasses.dataclass(frozen=True)
class Difference:
    """The largest difference in one array, and the largest that would have passed.

    Where rounding had to be ruled out, both are from the repetition in higher precision.
    """

    mesh: str
    kind: str
    name: str
    error: float
    allowed: float
    kernels: str


class Mismatch(AssertionError):
    """A check failed. An attribute is None where the check could not tell.

    Attributes:
        layer: the path of the faulty module, with its index if it is stacked; or "model" for the
            outermost one, "loss", "optimizer" or "function".
        direction: "forward", "backward" or "update".
        source: the line to look at, as "file:number".
        mesh: the smallest one that shows the fault.
    """

    def __init__(
        self,
        message: str,
        *,
        layer: str | None = None,
        direction: Direction | None = None,
        source: str | None = None,
        mesh: Mesh | None = None,
    ):
        super().__init__(message)
        self.layer, self.direction, self.source, self.mesh = layer, direction, source, mesh
