"""An Equinox model zoo with sharding-aware layers.

A weight says how it splits; the mesh says how far.
"""

from zoo import data, lora, losses, models, nn, testing
from zoo._analysis import StepReport, explain, gpu_devices, infer_splits, plan, tpu_devices
from zoo._base import Loss, ShardingWarning, UsageError
from zoo._checkpoint import save_checkpoint
from zoo._generation import generate, log_probabilities
from zoo._kernels import tuned_kernels
from zoo._parallel import batched
from zoo._pretrained import save_pretrained
from zoo._runs import Recipe, TableConfig, TuningConfig, from_pretrained, load_checkpoint
from zoo._sharding import (
    COLUMN,
    REPLICATED,
    ROW,
    Split,
    adopt_mesh,
    annotate,
    constrain,
    init_distributed,
    init_sharded,
    make_mesh,
    param,
    shard,
    shard_batch,
    shardings_of,
    show,
    splits_of,
    to_host,
    use_cpu_devices,
)
from zoo._train import Trainer, TrainState, per_layer
from zoo.nn import dequantize, quantize

__all__ = [
    "COLUMN",
    "REPLICATED",
    "ROW",
    "Loss",
    "Recipe",
    "ShardingWarning",
    "Split",
    "StepReport",
    "TableConfig",
    "TrainState",
    "Trainer",
    "TuningConfig",
    "UsageError",
    "adopt_mesh",
    "annotate",
    "batched",
    "constrain",
    "data",
    "dequantize",
    "explain",
    "from_pretrained",
    "generate",
    "gpu_devices",
    "infer_splits",
    "init_distributed",
    "init_sharded",
    "load_checkpoint",
    "log_probabilities",
    "lora",
    "losses",
    "make_mesh",
    "models",
    "nn",
    "param",
    "per_layer",
    "plan",
    "quantize",
    "save_checkpoint",
    "save_pretrained",
    "shard",
    "shard_batch",
    "shardings_of",
    "show",
    "splits_of",
    "testing",
    "to_host",
    "tpu_devices",
    "tuned_kernels",
    "use_cpu_devices",
]
