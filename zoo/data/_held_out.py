"""Choosing what to evaluate on, so that no copy of it is trained on."""

import collections
import hashlib
from collections.abc import Hashable, Iterable

import numpy as np
from jaxtyping import Bool, Int

from zoo._base import UsageError
from zoo.data._former import is_former


def digest(contents: bytes | memoryview) -> bytes:
    return hashlib.blake2b(contents, digest_size=12).digest()


def first_copies(keys: Iterable[Hashable]) -> Int[np.ndarray, " examples"]:
    """For each example, the index of the first one with the same key."""
    first: dict[Hashable, int] = {}
    return np.fromiter((first.setdefault(key, i) for i, key in enumerate(keys)), np.int64)


def held_out_among(
    keys: Iterable[Hashable], order: Int[np.ndarray, " examples"], count: int
) -> Bool[np.ndarray, " examples"]:
    """The first `count` in `order`, but each with all its copies, which have its key."""
    groups = np.arange(len(order)) if is_former() else first_copies(keys)
    sizes = collections.Counter(groups[order].tolist())  # in that order
    if len(sizes) == 1:
        raise UsageError(
            "There is only one example, or copies of one, so none can be held out. Give more, or "
            "give --eval-data."
        )
    taken = []
    for group, size in sizes.items():
        if size <= count:
            taken.append(group)
            count -= size
    return np.isin(groups, taken or [min(sizes, key=sizes.__getitem__)])
