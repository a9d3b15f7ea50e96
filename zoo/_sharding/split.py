"""How one array divides over the axes of a mesh."""

import dataclasses

import jax

from zoo._base import UsageError, check_count, plural

# Outermost first: the later an axis, the more it communicates, so the closer its devices lie.
AXES = ("pipeline", "data", "fsdp", "expert", "context", "tensor")
BATCH_AXES = ("data", "fsdp", "expert")
STAGE_AXIS = "zoo_stage"  # names the vmap over a pipeline's stages

Axis = str | tuple[str, ...] | None


# A pytree without leaves, so that a Split held in any field belongs to the tree's structure.
@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Split:
    """Names a mesh axis, a tuple of them, or None for each dimension of a weight.

    Args:
        axes: one for each dimension. Dimensions that precede the described ones are layer axes.
        unit: a split dimension is cut only at multiples of this, such as a head's size.

    Example:
        `zoo.Split("tensor", None)` is `zoo.COLUMN`.
    """

    axes: tuple[Axis, ...]
    unit: int

    def __init__(self, *axes: Axis, unit: int = 1):
        check_count("unit", unit)
        object.__setattr__(self, "axes", axes)
        object.__setattr__(self, "unit", unit)
        names = [name for group in self.groups for name in group]
        for name in names:
            if name not in AXES:
                raise UsageError(
                    f"{name!r} is not a mesh axis. For each dimension, give None, one of "
                    f"{', '.join(AXES)}, or a tuple of those."
                )
            if names.count(name) > 1:
                raise UsageError(f"{self} uses {name!r} twice. An axis can split one dimension.")

    @property
    def groups(self) -> tuple[tuple[str, ...], ...]:
        """The axes of each dimension, always as a tuple."""
        return tuple(() if a is None else a if isinstance(a, tuple) else (a,) for a in self.axes)

    def __repr__(self) -> str:
        if self in _NAMES:
            return _NAMES[self]
        parts = [repr(axis).replace("'", '"') for axis in self.axes]
        if self.unit != 1:
            parts.append(f"unit={self.unit}")
        return f"Split({', '.join(parts)})"


COLUMN = Split("tensor", None)
"""Cuts an `(out, in)` weight along its outputs, over the axis `tensor`."""
ROW = Split(None, "tensor")
"""Cuts an `(out, in)` weight along its inputs, over the axis `tensor`."""
REPLICATED = Split()
"""Leaves a weight whole, but for what the axis `fsdp` does to any large one."""

_NAMES = {COLUMN: "COLUMN", ROW: "ROW", REPLICATED: "REPLICATED"}


def check_split(split: object, where: str) -> Split:
    if not isinstance(split, Split):
        raise UsageError(
            f"{where} must be a zoo.Split, but is {split!r}. "
            'Use zoo.COLUMN, zoo.ROW, zoo.REPLICATED or, for example, zoo.Split("tensor", None).'
        )
    return split


def rank_error(name: str, shape: tuple[int, ...], split: Split) -> UsageError:
    rank = len(split.axes)
    axes = (split.axes + (None,) * len(shape))[: len(shape)]
    remedy = Split(*axes, unit=split.unit) if any(axes) else REPLICATED
    return UsageError(
        f"{name} has shape {shape}, but {split} describes {plural(rank, 'dimension')}.\n"
        f"Name an axis or None for each of its {len(shape)}, as in {remedy}."
    )
