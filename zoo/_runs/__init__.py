"""A recipe, its run directory, and a finished run loaded again."""

from zoo._runs.base import COPY
from zoo._runs.directory import (
    FORMAT,
    LOSSES,
    MOST_CLASSES,
    REPORTS,
    RunDirectory,
    enclosing_run,
    new_run_directory,
)
from zoo._runs.earlier import as_checkpoint
from zoo._runs.events import Events
from zoo._runs.export import export_run
from zoo._runs.load import load_checkpoint
from zoo._runs.pretrained import from_pretrained
from zoo._runs.recipe import (
    Recipe,
    abstract_model,
    abstract_step,
    as_planned,
    build_recipe,
    first_batch,
    import_file,
    is_shipped,
    load_recipe,
    model_for,
    recipe_names,
    trainer_options,
    with_splits,
)
from zoo._runs.stand_in import stand_in_for_base
from zoo._runs.start import Start, start_run
from zoo._runs.trained import Trained
from zoo._runs.tuning import TableConfig, TuningConfig
