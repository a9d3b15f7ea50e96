"""Hugging Face checkpoints, in and out."""

from zoo._pretrained.counts import check_counts
from zoo._pretrained.files import OF_TOWERS, OTHER_INPUT, PREPARING_INPUT, weight_files
from zoo._pretrained.load import from_pretrained, skeleton
from zoo._pretrained.replace import is_of_a_checkpoint
from zoo._pretrained.rounding import cost_of_rounding
from zoo._pretrained.save import save_pretrained
from zoo._pretrained.settings import CONFIG, GENERATION, Settings, settings_files
from zoo._pretrained.table import entries
from zoo._pretrained.tensors import Tensors
