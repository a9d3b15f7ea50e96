"""The table of what is measured."""

import dataclasses
import math
from typing import Any


@dataclasses.dataclass(frozen=True)
class Workload:
    """Each contender is `module.function`. The first is zoo, to which the others are compared."""

    contenders: tuple[str, ...]
    arguments: dict[str, Any] = dataclasses.field(default_factory=dict)
    tolerance: float = 1e-3  # relative, on the number that contenders must agree on


_MNIST = (
    "mnist.zoo_fit",
    "mnist.jax_loop",
    "mnist.equinox_loop",
    "mnist.flax_nnx_loop",
    "mnist.jax_scan",
)
_SHARDED_LLAMA = ("llama.zoo_step", "llama_nnx.flax_nnx")

WORKLOADS = {
    "mnist-1": Workload(_MNIST, {"devices": 1}),
    "mnist-4": Workload(_MNIST, {"devices": 4}),
    "limits": Workload(("limits.matrix_matrix", "limits.matrix_vector")),
    "wide": Workload(("wide.zoo_step", "wide.jax_row_row", "wide.zoo_auto")),
    "llama": Workload(("llama.zoo_step", "llama.eqx_zoo", "llama.torch_transformers")),
    "moe": Workload(("moe.zoo_step", "moe.eqx_zoo", "moe.torch_transformers")),
    "qwen3.5": Workload(("qwen3_5.zoo_step", "qwen3_5.torch_transformers")),
    "llama-fsdp": Workload(_SHARDED_LLAMA, {"fsdp": 4}),
    "llama-tensor": Workload(_SHARDED_LLAMA, {"tensor": 2}),
    "llama-mixed": Workload(_SHARDED_LLAMA, {"data": 2, "tensor": 2}),
    # Adam's first steps move every weight by the full rate, whatever its gradient's rounding.
    "cnn": Workload(("cnn.zoo_step", "cnn.equinox", "cnn.torch_cnn"), tolerance=1e-2),
    "decode": Workload(
        ("decode.zoo_generate", "decode.eqx_zoo", "decode.torch_transformers"), tolerance=0
    ),
    "beams": Workload(("beams.zoo_generate", "beams.torch_transformers"), tolerance=0),
    # The last makes no tokens, so none are checked.
    "decode-variants": Workload(
        ("decode.zoo_generate", "decode.zoo_highest", "decode.zoo_reading"),
        tolerance=math.inf,
    ),
    "quantized": Workload(
        tuple(f"quantized.zoo_{kind}" for kind in ("float32", "8_bits", "4_bits", "bfloat16")),
        tolerance=0.1,
    ),
    "overhead": Workload(("overhead.zoo_step", "overhead.equinox")),
}
