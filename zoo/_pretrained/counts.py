"""The counts in a config. A few digits there must not be able to keep zoo busy for ever."""

import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Any

from zoo._base import UsageError
from zoo._pretrained.table import Entry
from zoo.models import Family

# By the name of a setting, in transformers' configs or in ours.
_MOST = {
    r"(\w+_)?layers?|depths|sliding_window_pattern|\w+_interval": 2000,
    r"num_(labels|classes)|\w*max_distance": 10**6,
    r"\w+_size": 2**31 - 1,  # JAX counts in 32 bits
}
_LONGEST = {r"(\w+_)?(layers|sizes)|depths|layer_types|channels": 2000}
_PARTS = r"\w+_config(_dict)?|text|vision"


def check_counts(stored: Mapping[str, Any], file: str) -> None:
    """Needs no tensors, so it comes before anything is downloaded or built."""
    for name, value in stored.items():
        if isinstance(value, dict) and re.fullmatch(_PARTS, name):
            check_counts(value, file)
        values = value if isinstance(value, list) else [value]
        largest = max((x for x in values if isinstance(x, int | float)), default=0)
        for limits, found in ((_MOST, largest), (_LONGEST, len(values))):
            for pattern, most in limits.items():
                if re.fullmatch(pattern, name) and found > most:
                    raise UsageError(
                        f"{file} has {name}={str(value)[:40]}, and zoo's limit is {most:,}. "
                        "Correct it, or fetch it again."
                    )


def check_depth(config: Any, tensors: int, source: str) -> None:
    """In our own families, each layer has a tensor at the least."""
    for name, value in vars(config).items():
        if dataclasses.is_dataclass(value):
            check_depth(value, tensors, source)
        elif name in ("num_layers", "num_decoder_layers", "depths") and value is not None:
            _check(sum(value) if name == "depths" else value, "layers", tensors, source)


def check_pieces(table: list[Entry], family: Family, tensors: int, source: str) -> None:
    """A weight is stored as a tensor for each layer and expert. This is before those are named."""
    for entry in table:
        first = entry.name((0,) * entry.stacked).removeprefix(family.prefix)
        if not re.fullmatch(family.optional, first):
            count = math.prod(entry.leaf.shape[: entry.stacked - entry.stored.kept])
            _check(count, f"tensors like {entry.stored.name}", tensors, source)


def _check(count: int, what: str, tensors: int, source: str) -> None:
    if count > tensors:
        raise UsageError(
            f"The config.json of {source} implies {count:,} {what}, but there are {tensors:,} "
            "tensors in all. Is it the right one?"
        )
