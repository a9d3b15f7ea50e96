"""The checkpoint that a run started from. A LoRA run's own checkpoints refer to its weights."""

import dataclasses
import warnings
from pathlib import Path
from typing import Any, Self

import jax.numpy as jnp
from jax.sharding import Mesh

from zoo._base import Repository, UsageError
from zoo._checkpoint import Shared, checksum, raw
from zoo._pretrained import CONFIG, Tensors, from_pretrained
from zoo._sharding import weights_in

COPY = "base"  # the folder in a run, and the name that stands for it


@dataclasses.dataclass(frozen=True)
class Base:
    """As run.json has it."""

    name: str
    revision: str | None
    precision: str  # of the stored weights
    dtype: str | None  # that they were read in
    bits: int | None = None

    @classmethod
    def pin(cls, name: str, revision: str | None, dtype: Any, bits: int | None) -> Self:
        repository = Repository(name, revision)
        precision = Tensors(repository).precision()
        return cls(*repository.pinned(CONFIG), precision, dtype and jnp.dtype(dtype).name, bits)

    def location(self, run: Path) -> str:
        return str(run / COPY) if self.name == COPY else self.name

    def load(self, run: Path, mesh: Mesh | None, **options: Any) -> Any:
        options |= {"dtype": self.dtype, "revision": self.revision, "bits": self.bits}
        try:
            return from_pretrained(self.location(run), mesh, **options)
        except UsageError as error:
            raise UsageError(
                f"{run} was trained from {self.location(run)}, which cannot be read: {error}\n"
                f'If that has moved, correct the name under "base" in {run / "run.json"}.'
            ) from error

    def arrays(self, run: Path, mesh: Mesh | None, lacked: dict[str, Any]) -> dict[str, Any]:
        """Those that a checkpoint's entries refer to."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # they were given when the run began
            found = {leaf.path: leaf.value for leaf in weights_in(self.load(run, mesh))}
        return {path: found.get(entry["in_base"]) for path, entry in lacked.items()}


def paths_by_contents(model: Any) -> dict[tuple[Any, ...], str]:
    return {_contents(leaf.value): leaf.path for leaf in weights_in(model)}


def shared_with(base: dict[tuple[Any, ...], str], frozen: Any) -> dict[str, Shared]:
    """The frozen arrays that equal one of the base's, by their paths in a TrainState."""
    found = {f"model.{leaf.path}": _contents(leaf.value) for leaf in weights_in(frozen)}
    return {path: Shared(base[key], key[-1]) for path, key in found.items() if key in base}


def _contents(x: Any) -> tuple[Any, ...]:
    return x.shape, x.dtype, checksum(raw(x))
