"""An Equinox model zoo with sharding-aware layers.

A weight says how it splits; the mesh says how far.
"""

from zoo import data, models, nn, testing
from zoo._errors import ShardingWarning
from zoo._parallel.batched import batched
from zoo._sharding.annotations import annotate, param, splits_of
from zoo._sharding.batch import shard_batch
from zoo._sharding.constraints import constrain
from zoo._sharding.layout import shardings_of
from zoo._sharding.mesh import adopt_mesh, make_mesh, use_cpu_devices
from zoo._sharding.placement import init_sharded, shard, to_host
from zoo._sharding.show import show
from zoo._sharding.split import COLUMN, REPLICATED, ROW, Split
from zoo._train.recipe import Recipe
from zoo._train.state import Loss, TrainState
from zoo._train.trainer import Trainer

__all__ = [
    "COLUMN",
    "REPLICATED",
    "ROW",
    "Loss",
    "Recipe",
    "ShardingWarning",
    "Split",
    "TrainState",
    "Trainer",
    "adopt_mesh",
    "annotate",
    "batched",
    "constrain",
    "data",
    "init_sharded",
    "make_mesh",
    "models",
    "nn",
    "param",
    "shard",
    "shard_batch",
    "shardings_of",
    "show",
    "splits_of",
    "testing",
    "to_host",
    "use_cpu_devices",
]
