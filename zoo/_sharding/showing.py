"""Pictures of which device holds what."""

import dataclasses
import itertools
import math
from typing import Any

import jax
from jax.sharding import Mesh
from jaxtyping import PyTree
from rich import box
from rich.console import Console, ConsoleOptions, RenderableType, RenderResult
from rich.measure import Measurement
from rich.table import Table
from rich.text import Text

from zoo._base import UsageError, printable
from zoo._sharding.annotations import is_shaped, weights_in

_COLOURS = ("blue", "green", "magenta", "cyan", "yellow", "red")
_MOST_TILES = 8  # along each side of a picture


def format_bytes(count: float) -> str:
    power = min(int(math.log2(max(count, 1)) // 10), 4)
    return f"{count / 1024**power:.{int(power > 0)}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"


def format_shape(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def format_spec(spec: Any) -> str:
    names = ["+".join(axis) if isinstance(axis, tuple) else axis or "-" for axis in spec]
    return ", ".join(names) if any(spec) else "whole"


def _ids(ids: list[int]) -> str:
    """Abbreviates runs: 0-3,6."""
    runs = [
        [n for _, n in run]
        for _, run in itertools.groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0])
    ]
    parts = [f"{r[0]}-{r[-1]}" if len(r) > 2 else ",".join(map(str, r)) for r in runs]
    return ",".join(_shortened(parts, 4, "…"))


def _shortened(items: list[Any], most: int, ellipsis: Any) -> list[Any]:
    return items if len(items) <= most else [*items[:most], ellipsis]


def _holders(x: Any) -> dict[tuple[int, ...], list[int]]:
    """Device ids by the corner at which their shard starts."""
    holders: dict[tuple[int, ...], list[int]] = {}
    for device, index in x.sharding.devices_indices_map(x.shape).items():
        holders.setdefault(tuple(part.start or 0 for part in index), []).append(device.id)
    return holders


def _tiles(x: Any) -> list[list[str]]:
    """The last dimension runs across the picture, and all others down it."""
    if getattr(x, "sharding", None) is None:
        return [["host" if not isinstance(x, jax.ShapeDtypeStruct) else "nowhere"]]
    rows = itertools.groupby(sorted(_holders(x).items()), lambda item: item[0][:-1])
    tiles = [[_ids(ids) for _, ids in row] for _, row in rows]
    tiles = [_shortened(row, _MOST_TILES, "…") for row in tiles]
    return _shortened(tiles, _MOST_TILES, ["…"] * len(tiles[0]))


def _picture(tiles: list[list[str]]) -> Text:
    width = max(len(tile) for row in tiles for tile in row)
    colours = itertools.cycle(_COLOURS)
    return Text("\n").join(
        Text("").join(Text(f"[{tile:^{width}}]", next(colours)) for tile in row) for row in tiles
    )


def shard_shape(x: Any) -> tuple[int, ...]:
    sharding = getattr(x, "sharding", None)
    return tuple(x.shape if sharding is None else sharding.shard_shape(x.shape))


def shard_bytes(x: Any) -> int:
    return math.prod(shard_shape(x)) * x.dtype.itemsize


@dataclasses.dataclass(frozen=True)
class _FoldedPath:
    """A weight's path, which a narrow column breaks before a dot instead of inside a name."""

    path: str

    def __rich_measure__(self, console: Console, options: ConsoleOptions) -> Measurement:
        return Measurement(1, len(self.path))

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        line, *names = self.path.split(".")
        for name in names:
            if len(f"{line}.{name}") > options.max_width:
                yield Text(line)
                line = " "
            line += f".{name}"
        yield Text(line)


def weights_table(model: PyTree) -> Table:
    weights = weights_in(model)
    whole = sum(math.prod(leaf.shape) * leaf.value.dtype.itemsize for leaf in weights)
    held = sum(shard_bytes(leaf.value) for leaf in weights)
    caption = f"{format_bytes(held)} per device, of {format_bytes(whole)}"
    table = Table(box=box.SIMPLE_HEAD, caption=caption, caption_justify="left", pad_edge=False)
    for title in ("weight", "shape", "split", "per device", "devices"):
        table.add_column(title, overflow="fold")
    for leaf in weights:
        table.add_row(
            _FoldedPath(printable(leaf.path)),
            format_shape(leaf.shape),
            format_spec(getattr(getattr(leaf.value, "sharding", None), "spec", ())),
            format_shape(shard_shape(leaf.value)),
            _picture(_tiles(leaf.value)),
        )
    return table


def _grid(tiles: list[list[str]], title: str) -> Table:
    table = Table(title=title, title_justify="left", show_header=False, show_lines=True)
    table.min_width = len(title)
    colours = itertools.cycle(_COLOURS)
    for row in tiles:
        table.add_row(*(Text(tile, next(colours), justify="center") for tile in row))
    return table


def mesh_picture(mesh: Mesh) -> Table:
    """Device ids, with the innermost axis across and the others down."""
    sizes = {axis: size for axis, size in mesh.shape.items() if size > 1} or {"data": 1}
    *down, across = sizes
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    table.add_column(",".join(down))
    columns = min(sizes[across], _MOST_TILES)
    for position in range(columns):
        table.add_column(
            f"{across} {position}" if position == 0 else str(position), justify="right"
        )
    ids = mesh.device_ids.reshape(-1, sizes[across])
    labels = itertools.product(*(range(sizes[axis]) for axis in down))
    for label, row in zip(labels, ids[:_MOST_TILES], strict=False):
        table.add_row(",".join(map(str, label)), *(Text(f"[{n}]", "cyan") for n in row[:columns]))
    if (hidden := ids.size - ids[:_MOST_TILES, :columns].size) > 0:
        table.caption = f"and {hidden} more"
    return table


def show(model_or_array: PyTree) -> None:
    """Prints which device holds which part of an array, or of each weight of a model.

    Args:
        model_or_array: either of those, or a mesh.
    """
    x: Any = model_or_array
    picture: RenderableType
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(x)):
        raise UsageError("Arrays have no devices yet inside jit. Call zoo.show on the result.")
    if isinstance(x, Mesh):
        picture = mesh_picture(x)
    elif is_shaped(x):
        picture = _grid(_tiles(x), f"{format_shape(x.shape)} as {format_shape(shard_shape(x))}")
    else:
        picture = weights_table(x)
    Console().print(picture)
