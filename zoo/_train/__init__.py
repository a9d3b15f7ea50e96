"""The Trainer, and the runs built on it."""

from zoo._train.evaluation import macro_f1, precision_and_recall
from zoo._train.fit import Callback, Report
from zoo._train.layerwise import per_layer
from zoo._train.metrics import for_the_user
from zoo._train.optimizers import for_trainer, keeps_an_average
from zoo._train.program import Program, flatten
from zoo._train.state import TrainState
from zoo._train.step import Step, call_loss
from zoo._train.trainer import Trainer
