"""Runs the tutorial, and saves what each block prints as the picture that follows it."""

import contextlib
import io
import os
import re
import tempfile
from pathlib import Path

from rich.console import Console
from rich.padding import Padding
from rich.text import Text

DOCS = Path(__file__).resolve().parents[1]
WIDTH = 100
BLOCK = re.compile(r"^```python\n(.*?)^```\n(?:\n!\[[^\]]*\]\(([^)]+)\))?", re.M | re.S)

# Rich's own template fetches a font and draws a window's frame.
TEMPLATE = """<svg viewBox="0 0 {terminal_width} {terminal_height}" width="{terminal_width}"
xmlns="http://www.w3.org/2000/svg">
<style>
text {{ font: {char_height}px "DejaVu Sans Mono", Menlo, Consolas, monospace; }}
{styles}
</style>
<defs>{lines}</defs>
<rect width="100%" height="100%" rx="8" fill="#292929"/>
{matrix}
</svg>
"""


def as_svg(printed: str, name: str) -> str:
    lines = [line.rstrip() for line in printed.strip("\n").splitlines()]
    padded = "\n".join(["", *lines, ""])
    console = Console(file=io.StringIO(), record=True, width=WIDTH)
    console.print(Padding(Text.from_ansi(padded), (0, 2)))
    return console.export_svg(code_format=TEMPLATE, unique_id=name)


def main() -> None:
    os.environ.update(FORCE_COLOR="1", COLUMNS=str(WIDTH - 4))
    names = {"__name__": "tutorial"}
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        for code, picture in BLOCK.findall((DOCS / "tutorial.md").read_text()):
            with contextlib.redirect_stdout(io.StringIO()) as printed:
                exec(code, names)
            if picture:
                (DOCS / picture).write_text(as_svg(printed.getvalue(), Path(picture).stem))


if __name__ == "__main__":
    main()
