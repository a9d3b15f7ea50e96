"""Loading a checkpoint, with whatever it leaves to its run's base model."""

import os
from typing import Any, Literal, TypeVar

from jax.sharding import Mesh

from zoo._base import UsageError, absolute
from zoo._checkpoint import read_checkpoint
from zoo._runs.directory import enclosing_run

T = TypeVar("T")


def load_checkpoint(
    directory: str | os.PathLike[str],
    like: T,
    mesh: Mesh | None = None,
    *,
    step: int | Literal["best"] | None = None,
) -> T:
    """Reads a checkpoint, onto any mesh. For a LoRA run, that reads its base model too.

    Args:
        directory: a directory of checkpoints, one of those, or a run directory. It may be a
            gs:// URL.
        like: a `TrainState`, or a model to load alone; real, or from `eqx.filter_eval_shape`. It
            gives the structure and the annotations, and any dropout rates and `inference` switches.
        mesh: where the arrays go; by default, where those of `like` are.
        step: which checkpoint; by default the newest. If that is corrupt, a `TrainState` comes
            from the one before, and a model alone is refused. "best" is the one with the highest
            `score` in `Trainer.fit`.
    """
    path = absolute(directory)
    run = enclosing_run(path)

    def from_base(lacked: dict[str, Any]) -> dict[str, Any]:
        if run is None or (base := run.base()) is None:
            raise UsageError(
                f"{path} holds only what was trained, and its run names the base model that has "
                "the rest. Load it from inside that run directory."
            )
        return base.arrays(run.path, mesh, lacked)

    folder = path / "checkpoints" if (path / "run.json").is_file() else path
    return read_checkpoint(folder, like, mesh, step, from_base)
