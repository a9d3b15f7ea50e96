"""What `explain` finds."""

import dataclasses
import math
from typing import Any

from jax.sharding import Mesh

from zoo._analysis import render
from zoo._analysis.collectives import Collective
from zoo._sharding import Split, sizes_of


@dataclasses.dataclass(frozen=True)
class Weight:
    """`axes` is what really splits each dimension; `reason` says why it is not split more.

    `undivided` is whether that is because the mesh does not divide one of its sizes.
    """

    path: str
    shape: tuple[int, ...]
    split: Split
    axes: tuple[tuple[str, ...], ...]
    shard_shape: tuple[int, ...]
    bytes_per_device: int
    reason: str | None
    undivided: bool
    is_bias: bool


@dataclasses.dataclass(frozen=True)
class Memory:
    """Bytes on each device. `other` is the batch, model state, padding and undonated outputs."""

    weights: int
    optimizer: int
    temporaries: int
    other: int
    limit: int | None


@dataclasses.dataclass(frozen=True, repr=False)
class StepReport:
    """A compiled training step. Print it, or leave it last in a notebook's cell.

    Attributes:
        mesh: the mesh that it was compiled for.
        accumulation_steps: the number of microbatches.
        batch_shapes: of the batch's fields.
        compute_dtype: the trainer's.
        weights: each one's `path`, `shape`, `split`, `shard_shape` and `bytes_per_device`, and the
            `reason` if it is left whole.
        memory: the bytes of `weights`, `optimizer`, `temporaries` and `other`, and the `limit`.
        collectives: each one's `kind`, `axes`, `layer`, `phase`, `count` and `bytes` in a step.
        flops: the arithmetic in a step, without padding's taps and skipped blocks of attention.
        device_flops: one device's part of that, repeated work included.
        compute_seconds: an estimate; NaN on a device whose figures are not known.
        communication_seconds: likewise.
        advice: where the layout wastes communication or work.
        unread: what in the program was not understood; normally nothing.
        hlo: the compiled program.
        inferred: for a model with no `tensor` splits, those of `zoo.infer_splits`.
        inferred_applied: whether this report is of the model with those.
        kernels: by the path of each attention and expert layer, the kernel that it gets.
        remat: that of the model's stacks.
        remat_added: whether `plan` chose that. Give it to the model's config, or to each `Stack`.
        split_optimizer: as in `Trainer`.
    """

    mesh: Mesh
    accumulation_steps: int
    batch_shapes: list[tuple[int, ...]]
    compute_dtype: str | None
    weights: list[Weight]
    memory: Memory
    collectives: list[Collective]
    flops: float
    device_flops: float
    compute_seconds: float
    communication_seconds: float
    advice: list[str]
    unread: list[str]
    hlo: str
    inferred: dict[str, Split] = dataclasses.field(default_factory=dict)
    inferred_applied: bool = False
    kernels: dict[str, str] = dataclasses.field(default_factory=dict)
    remat: bool | str = False
    remat_added: bool = False
    split_optimizer: bool = False

    @property
    def bytes_per_device(self) -> int:
        return (
            self.memory.weights
            + self.memory.optimizer
            + self.memory.temporaries
            + self.memory.other
        )

    @property
    def fits(self) -> bool:
        return self.memory.limit is None or self.bytes_per_device <= self.memory.limit

    @property
    def seconds(self) -> float:
        """Of a step, with no overlap of computing and communicating."""
        return self.compute_seconds + self.communication_seconds

    def to_dict(self) -> dict[str, Any]:
        """Ready for JSON, and without the HLO."""
        names = [field.name for field in dataclasses.fields(self) if field.name != "hlo"]
        found = {
            name: getattr(self, name) for name in (*names, "bytes_per_device", "fits", "seconds")
        }
        if math.isnan(self.seconds):
            found |= {name: None for name in found if name.endswith("seconds")}
        return found | {
            "mesh": {**dict.fromkeys(["data"], 1), **sizes_of(self.mesh)},
            "device": self.mesh.devices.flat[0].device_kind,
            "weights": [vars(weight) | {"split": repr(weight.split)} for weight in self.weights],
            "inferred": {path: repr(split) for path, split in self.inferred.items()},
            "memory": vars(self.memory),
            "collectives": [vars(collective) for collective in self.collectives],
        }

    def __rich__(self) -> Any:
        return render.report(self)

    def __repr__(self) -> str:
        return render.as_text(self)

    def _repr_html_(self) -> str:
        return render.as_html(self)


class Plan(list[StepReport]):
    """Reports, best first, that print as one table."""

    def __rich__(self) -> Any:
        return render.plan(self)

    def __repr__(self) -> str:
        return render.as_text(self)

    def _repr_html_(self) -> str:
        return render.as_html(self)
