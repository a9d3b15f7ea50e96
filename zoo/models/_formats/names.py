"""Rows for a family's table of names."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from zoo.models._formats.family import StoredWeight
from zoo.models._layering import Alone, runs_in

Names = Mapping[str, str | StoredWeight]

QKV = {"attention.query": 1, "attention.key": 1, "attention.value": 1}


def in_blocks(
    theirs: str, names: Mapping[str, str | StoredWeight], stack: str = "blocks"
) -> dict[str, str | StoredWeight]:
    """Rows of a table for the layers of a stack."""
    return {
        f"{stack}.layers.{path}": theirs + name
        if isinstance(name, str)
        else dataclasses.replace(name, name=theirs + name.name)
        for path, name in names.items()
    }


def fused(name: str, parts: Mapping[str, int], **options: Any) -> dict[str, StoredWeight]:
    """Rows for the layers that one tensor holds, from their paths to their relative sizes."""
    sizes = tuple(parts.values())
    return {
        path: StoredWeight(name=name, parts=sizes, part=i, **options)
        for i, path in enumerate(parts)
    }


def names_in_stacks(
    kinds: Sequence[Any], theirs: str, names_of: Callable[[Any], Names]
) -> dict[str, str | StoredWeight]:
    """Rows of a table for `blocks`, as `stacked` makes it. `theirs` starts each layer's names."""
    table: dict[str, str | StoredWeight] = {}
    runs = runs_in(kinds)
    for i, run in enumerate(runs):
        stack = "blocks" if len(runs) == 1 else f"blocks.parts.{i}"
        for j, kind in enumerate(run.pattern):
            layer = f"{stack}.layers" if len(run.pattern) == 1 else f"{stack}.layers.parts.{j}"
            start, place = theirs, {"first": run.start + j, "step": len(run.pattern)}
            if isinstance(kind, Alone):
                kind, layer, start, place = kind.kind, stack, theirs.format(run.start), {}
            for path, name in names_of(kind).items():
                stored = StoredWeight(name=name) if isinstance(name, str) else name
                table[f"{layer}.{path}"] = dataclasses.replace(
                    stored,
                    name=start + stored.name,
                    **place,  # type: ignore[arg-type]
                )
    return table
