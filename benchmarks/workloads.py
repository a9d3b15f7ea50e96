"""The table of what is measured. The first contender of each workload is zoo."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class Workload:
    module: str
    contenders: tuple[str, ...]
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    tolerance: float = 1e-3  # relative, on the number that contenders must agree on


_MNIST = ("zoo_fit", "jax_loop", "equinox_loop", "flax_nnx_loop", "jax_scan")

WORKLOADS = {
    "mnist-1": Workload("mnist", _MNIST, {"devices": 1}),
    "mnist-4": Workload("mnist", _MNIST, {"devices": 4}),
}
