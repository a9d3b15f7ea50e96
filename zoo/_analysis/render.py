"""Reports as tables."""

import collections
import io
import json
import math
import shutil
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.table import Table
from rich.text import Text

from zoo._base import first_few, printable
from zoo._sharding import (
    Split,
    describe,
    format_bytes,
    format_shape,
    format_spec,
    mesh_picture,
    to_spec,
)

_SHORT_NAMES = 32  # characters of a list of layers that is given in full


def _recorded(renderable: Any, width: int) -> Console:
    console = Console(file=io.StringIO(), record=True, width=width, force_jupyter=False)
    console.print(renderable, crop=False)
    return console


def as_text(renderable: Any) -> str:
    lines = _recorded(renderable, max(shutil.get_terminal_size().columns, 120)).export_text()
    return "\n".join(line.rstrip() for line in lines.splitlines())


def as_html(renderable: Any) -> str:
    layout = '<pre style="line-height:1.2;overflow-x:auto">{code}</pre>'
    return _recorded(renderable, 120).export_html(inline_styles=True, code_format=layout)


def _seconds(seconds: float) -> str:
    if math.isnan(seconds):
        return "unknown"
    return f"{seconds:.2f} s" if seconds >= 1 else f"{seconds * 1e3:.3g} ms"


def _table(titles: str, rows: Sequence[Sequence[str]]) -> Table:
    """Titles are separated by commas; one that starts with > is aligned right."""
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False)
    for title in titles.split(","):
        right = title.startswith(">")
        table.add_column(
            title.lstrip(">"), justify="right" if right else "left", overflow="fold", no_wrap=right
        )
    for row in rows:
        table.add_row(*(Text(printable(cell)) for cell in row))
    return table


def _devices(report: Any) -> str:
    kind = report.mesh.devices.flat[0].device_kind
    return f"{report.mesh.size} x {'virtual CPU' if kind == 'cpu' else kind}, compiled and not run"


def savings_of(report: Any) -> str:
    """The settings by which it saves memory."""
    remat = [f"remat={report.remat!r}"] if report.remat else []
    return ", ".join(remat + (["split_optimizer=True"] if report.split_optimizer else []))


def _work(report: Any) -> Text:
    shapes = ", ".join(map(format_shape, report.batch_shapes))
    precision = report.compute_dtype or "the weights' precision"
    return Text(f"A batch of {shapes}, computed in {precision}")


def _advice(report: Any) -> list[Text]:
    indents: dict[str, Any] = {"initial_indent": "Advice   ", "subsequent_indent": " " * 9}
    return [Text(textwrap.fill(line, 80, **indents), "yellow") for line in report.advice]


def annotation_code(splits: Mapping[str, Split]) -> str:
    lines = "".join(f"    {json.dumps(path)}: zoo.{split},\n" for path, split in splits.items())
    return f"model = zoo.annotate(model, {{\n{lines}}})"


def _inferred(report: Any) -> list[Text]:
    if not report.inferred:
        return []
    title = "This model has no tensor splits. These were inferred, and "
    title += (
        "are applied above:" if report.inferred_applied else "infer=True (--infer) applies them:"
    )
    return [
        Text(f"\n{title}"),
        Text(annotation_code(report.inferred), no_wrap=True, overflow="ignore"),
    ]


def _communication(report: Any) -> Table | Text:
    totals: dict[tuple[str, ...], list[int]] = collections.defaultdict(lambda: [0, 0])
    for c in report.collectives:
        layers = c.layer.split(", ")
        layer = c.layer if len(c.layer) <= _SHORT_NAMES else first_few(layers, 1)
        if c.weights:
            layer += " (weights)"
        total = totals[c.kind, "+".join(c.axes), c.phase, layer]
        total[:] = total[0] + c.count, total[1] + c.bytes
    ranked = sorted(totals.items(), key=lambda item: -item[1][1])
    rows = [(*key, str(count), format_bytes(size)) for key, (count, size) in ranked]
    return (
        _table("collective,axes,phase,layer,>runs,>per step", rows)
        if rows
        else Text("No collectives.\n")
    )


def report(report: Any) -> Group:
    memory, parts = report.memory, ""
    if report.accumulation_steps > 1:
        parts = f", {report.accumulation_steps} microbatches"
    if savings := savings_of(report):
        parts += f", {savings}"
    weights = [
        (
            w.path,
            format_shape(w.shape),
            format_spec(to_spec(list(w.axes))),
            format_bytes(w.bytes_per_device),
            w.reason or "",
        )
        for w in report.weights
    ]
    held = ", ".join(
        f"{name} {format_bytes(n)}" for name, n in vars(memory).items() if name != "limit"
    )
    verdict = ""
    if memory.limit is not None:
        verdict = (
            f", which {'fits' if report.fits else 'DOES NOT FIT'} in {format_bytes(memory.limit)}"
        )
    moved = format_bytes(sum(c.bytes for c in report.collectives))
    return Group(
        Text(f"Mesh {describe(report.mesh)}{parts}, on {_devices(report)}", "bold"),
        _work(report),
        mesh_picture(report.mesh),
        _table("weight,shape,split,>per device,left whole because", weights),
        *([_table("layer,kernel", list(report.kernels.items()))] if report.kernels else []),
        _communication(report),
        Text(
            f"Memory   {format_bytes(report.bytes_per_device)} per device{verdict}",
            "" if report.fits else "red",
        ),
        Text(f"         {held}"),
        Text(f"FLOPs    {report.flops:.3g} a step; {report.device_flops:.3g} on each device"),
        Text(
            f"Time     about {_seconds(report.seconds)}: {_seconds(report.compute_seconds)} "
            f"computing and reading memory, {_seconds(report.communication_seconds)} "
            f"communicating {moved}"
        ),
        *_advice(report),
        *(Text(f"Unread   {line}", "red") for line in report.unread),
        *_inferred(report),
    )


def plan(reports: Sequence[Any]) -> Group:
    rows = [
        (
            " ".join([describe(r.mesh), savings_of(r)]).strip(),
            str(r.accumulation_steps),
            *map(_seconds, (r.seconds, r.compute_seconds, r.communication_seconds)),
            format_bytes(r.bytes_per_device),
        )
        for r in reports
    ]
    return Group(
        Text(f"Estimated step times on {_devices(reports[0])}", "bold"),
        _work(reports[0]),
        _table("mesh,>accumulation,>step,>compute,>communication,>memory", rows),
        *_advice(reports[0]),
        *_inferred(reports[0]),
    )
