"""An Equinox model zoo with sharding-aware layers.

A weight says how it splits; the mesh says how far.
"""

from zoo import data, lora, losses, models, nn, testing
from zoo._analysis.explain import explain
from zoo._analysis.plan import plan
from zoo._analysis.report import StepReport
from zoo._analysis.tpu import tpu_devices
from zoo._checkpoint.save import save_checkpoint
from zoo._errors import ShardingWarning, UsageError
from zoo._generation.generate import generate
from zoo._infer.splits import infer_splits
from zoo._kernels.selector import tuned_kernels
from zoo._loss import Loss
from zoo._parallel.batched import batched
from zoo._pretrained.load import from_pretrained
from zoo._pretrained.save import save_pretrained
from zoo._runs.load import load_checkpoint
from zoo._runs.recipe import Recipe
from zoo._sharding.annotations import annotate, param, splits_of
from zoo._sharding.batch import shard_batch
from zoo._sharding.constraints import constrain
from zoo._sharding.hosts import init_distributed
from zoo._sharding.layout import shardings_of
from zoo._sharding.mesh import adopt_mesh, make_mesh, use_cpu_devices
from zoo._sharding.placement import init_sharded, shard, to_host
from zoo._sharding.show import show
from zoo._sharding.split import COLUMN, REPLICATED, ROW, Split
from zoo._train.per_layer import per_layer
from zoo._train.state import TrainState
from zoo._train.trainer import Trainer

__all__ = [
    "COLUMN",
    "REPLICATED",
    "ROW",
    "Loss",
    "Recipe",
    "ShardingWarning",
    "Split",
    "StepReport",
    "TrainState",
    "Trainer",
    "UsageError",
    "adopt_mesh",
    "annotate",
    "batched",
    "constrain",
    "data",
    "explain",
    "from_pretrained",
    "generate",
    "infer_splits",
    "init_distributed",
    "init_sharded",
    "load_checkpoint",
    "lora",
    "losses",
    "make_mesh",
    "models",
    "nn",
    "param",
    "per_layer",
    "plan",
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
