"""Inputs of which each layer gets its own: the keyword `layer_inputs`, with a row for each."""

import itertools
from collections.abc import Sequence
from typing import Any

from jaxtyping import Array, Shaped

from zoo._base import UsageError


def layer_count(part: Any) -> int:
    """Of a stack or a series, however nested. Anything else is one layer."""
    return getattr(part, "_layer_count", 1)


def check_rows(inputs: Shaped[Array, "layers ..."], count: int) -> None:
    if len(inputs) != count:
        raise UsageError(f"layer_inputs has {len(inputs)} rows, but there are {count} layers.")


def rows_for(parts: Sequence[Any], inputs: Shaped[Array, "layers ..."] | None) -> list[Any]:
    if inputs is None:
        return [None] * len(parts)
    ends = list(itertools.accumulate(map(layer_count, parts), initial=0))
    check_rows(inputs, ends[-1])
    return [inputs[start:stop] for start, stop in itertools.pairwise(ends)]
