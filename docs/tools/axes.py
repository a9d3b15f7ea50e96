"""Draws what each of two devices holds, for each axis of the mesh."""

from pathlib import Path
from typing import NamedTuple

PICTURES = Path(__file__).resolve().parents[1] / "pictures"
COLOURS = ("#2f6fd0", "#d9730d")  # of the two devices
CELL, PANEL, GAP = 13, 270, 150
EXAMPLES, TOKENS, WEIGHT_SIDE = 4, 6, 2
WEIGHTS = ("dense", "expert", "expert")


class Axis(NamedTuple):
    cuts_batch_by: str | None
    cuts_model_by: str | None
    exchange: tuple[str, str]


AXES = {
    "data": Axis("example", None, ("all-reduce", "of gradients")),
    "fsdp": Axis("example", "row", ("all-gather", "of each layer")),
    "tensor": Axis(None, "row", ("all-reduce", "of activations")),
    "context": Axis("token", None, ("keys and values,", "round a ring")),
    "expert": Axis("example", "expert", ("all-to-all", "of tokens")),
    "pipeline": Axis(None, "layer", ("activations,", "by microbatch")),
}


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="middle" {style}>{words}</text>'


def cell(x: float, y: float, device: int, holder: int | None) -> str:
    """`holder` is the one device that has this cell, or None if both have it."""
    colour = COLOURS[device] if holder in (device, None) else "#e4e4e4"
    return f'<rect x="{x}" y="{y}" width="{CELL - 1}" height="{CELL - 1}" fill="{colour}"/>'


def batch(axis: Axis, device: int) -> list[str]:
    parts = [text(14 + TOKENS * CELL / 2, 50, "batch")]
    for example in range(EXAMPLES):
        for token in range(TOKENS):
            holders = {"example": 2 * example // EXAMPLES, "token": 2 * token // TOKENS}
            holder = holders.get(axis.cuts_batch_by)
            parts.append(cell(14 + token * CELL, 62 + example * CELL, device, holder))
    return parts


def model(axis: Axis, device: int) -> list[str]:
    parts = [text(167, 50, "dense"), text(226, 50, "experts")]
    for layer in range(2):
        top = 58 + 34 * layer
        parts.append(text(126, top + 17, f"layer {layer}"))
        for at, kind in enumerate(WEIGHTS):
            left = 154 + 32 * at + (12 if kind == "expert" else 0)
            for row in range(WEIGHT_SIDE):
                expert = at - 1 if kind == "expert" else None
                holder = {"row": row, "layer": layer, "expert": expert}.get(axis.cuts_model_by)
                for column in range(WEIGHT_SIDE):
                    parts.append(cell(left + column * CELL, top + row * CELL, device, holder))
    return parts


def diagram(axis: Axis) -> str:
    width, middle = 2 * PANEL + GAP + 12, PANEL + GAP / 2 + 6
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {width} 144" width="{width}"',
        'font-family="sans-serif" font-size="12" fill="#333">',
        '<rect width="100%" height="100%" rx="8" fill="white"/>',
    ]
    for device, colour in enumerate(COLOURS):
        parts += [
            f'<g transform="translate({6 + device * (PANEL + GAP)} 6)">',
            f'<rect width="{PANEL}" height="132" rx="6" fill="none" stroke="{colour}"/>',
            text(PANEL / 2, 22, f"device {device}", f'fill="{colour}" font-weight="bold"'),
            *batch(axis, device),
            *model(axis, device),
            "</g>",
        ]
    arrow = f"M{middle - 55} 72 h110 m-7 -5 l7 5 l-7 5 M{middle - 48} 67 l-7 5 l7 5"
    parts += [
        f'<path d="{arrow}" fill="none" stroke="#333"/>',
        text(middle, 60, axis.exchange[0]),
        text(middle, 93, axis.exchange[1]),
        "</svg>\n",
    ]
    return "\n".join(parts)


if __name__ == "__main__":
    for name, axis in AXES.items():
        (PICTURES / f"axis-{name}.svg").write_text(diagram(axis))
