"""Checkpoints, on Orbax."""

from zoo._checkpoint.checksums import checksum, random_signs
from zoo._checkpoint.folder import best_of, read_scores, steps_in
from zoo._checkpoint.load import newest_intact, read_checkpoint
from zoo._checkpoint.lock import locked
from zoo._checkpoint.manifest import CorruptError, Manifest, Shared, named_arrays, raw
from zoo._checkpoint.older import base_named_by, has_first_values, started_as_zeros, upgraded_record
from zoo._checkpoint.save import Writer, save_checkpoint, writing
