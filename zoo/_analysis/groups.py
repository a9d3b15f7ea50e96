"""Which mesh axes a collective runs along."""

import math
import re
from collections.abc import Mapping

import numpy as np


def _numbers(text: str | None) -> list[int]:
    return [int(n) for n in re.findall(r"\d+", text or "")]


def _ids(text: str) -> np.ndarray:
    """A list, or `[shape]T(order)`: the numbers from 0 in that shape, transposed."""
    if iota := re.fullmatch(r"\[([\d,]+)\](?:T\(([\d,]+)\))?", text):
        shape = _numbers(iota[1])
        return (
            np.arange(math.prod(shape))
            .reshape(shape)
            .transpose(_numbers(iota[2]) or range(len(shape)))
            .ravel()
        )
    return np.array(_numbers(text))


def _along_named_axes(mesh: str, ids: str | None, along: str) -> np.ndarray:
    """An axis may be cut: `'x':(2)4` is the part of size 4 that follows a part of size 2."""
    sizes = {name: int(size) for name, size in re.findall(r"'?(\w+)'?=(\d+)", mesh)}
    chosen = [
        (name, int(before or 1), int(size or sizes[name]))
        for name, before, size in re.findall(r"'?(\w+)'?(?::\((\d+)\)(\d+))?", along)
    ]
    shape: list[int] = []
    dims = {}
    for name, whole in sizes.items():
        cuts = {1, whole, *(n for axis, a, b in chosen if axis == name for n in (a, a * b))}
        edges = sorted(cuts)
        for start, stop in zip(edges, edges[1:] or edges, strict=False):
            dims[name, start] = len(shape)
            shape.append(stop // start)
    inner = [dims[name, before] for name, before, _ in chosen]
    devices = (np.arange(math.prod(shape)) if ids is None else _ids(ids)).reshape(shape)
    groups = np.moveaxis(devices, inner, range(-len(inner), 0))
    return groups.reshape(-1, math.prod(size for _, _, size in chosen))


def device_groups(attributes: str, devices: int) -> list[list[int]] | None:
    """The groups, or a permute's pairs, as positions in the mesh. None for an unknown notation."""
    text = re.split(r"replica_groups=|source_target_pairs=", attributes, maxsplit=1)[-1]
    try:
        if text.startswith("{}"):
            return [list(range(devices))]
        if listed := re.match(r"\{(\{[\d, ]*\},? ?)+\}", text):
            return [_numbers(group) for group in re.findall(r"\{([\d, ]+)\}", listed[0])]
        if iota := re.match(r"\[([\d,]+)\]<=(\[[\d,]+\](?:T\([\d,]+\))?)", text):
            return _ids(iota[2]).reshape(_numbers(iota[1])).tolist()
        if named := re.match(r"mesh\[(.*?)\](?:,? ?device_ids=\((.*?)\))? \{(.*?)\}", text):
            return _along_named_axes(named[1], named[2], named[3]).tolist()
    except (ValueError, KeyError):
        pass
    return None


def axes_of(groups: list[list[int]], shape: Mapping[str, int]) -> tuple[str, ...]:
    """Those along which the devices of some group differ."""
    places = [np.array(np.unravel_index(group, tuple(shape.values()))) for group in groups]
    varies = np.any([np.ptp(place, axis=1) > 0 for place in places], axis=0)
    return tuple(axis for axis, used in zip(shape, varies, strict=True) if used)
