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
    "limits": Workload("limits", ("matrix_matrix", "matrix_vector")),
    "wide": Workload("wide", ("zoo_step", "jax_row_row", "zoo_auto")),
    "llama": Workload("llama", ("zoo_step", "eqx_zoo", "torch_transformers")),
    "llama-fsdp": Workload("llama", ("zoo_step", "flax_nnx"), {"fsdp": 4}),
    "llama-tensor": Workload("llama", ("zoo_step", "flax_nnx"), {"tensor": 2}),
    "llama-mixed": Workload("llama", ("zoo_step", "flax_nnx"), {"data": 2, "tensor": 2}),
    # Adam's first steps move every weight by the full rate, whatever its gradient's rounding.
    "cnn": Workload("cnn", ("zoo_step", "equinox", "torch_cnn"), tolerance=1e-2),
    "decode": Workload("decode", ("zoo_generate", "eqx_zoo", "torch_transformers"), tolerance=0),
    "overhead": Workload("overhead", ("zoo_step", "equinox")),
}
