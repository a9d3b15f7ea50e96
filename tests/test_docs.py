"""The manual's examples run. CONTRIBUTING.md says how each kind of block is treated."""

import re
import shlex
import shutil
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from scipy.io import wavfile

from tests.files import MEANINGS, chat_model, coloured_photos, json_lines
from tests.helpers import cli, command, python
from zoo._cli.app import zoo as commands

ROOT = Path(__file__).parent.parent
PAGES = [
    ROOT / "README.md",
    ROOT / "CONTRIBUTING.md",
    ROOT / "CHANGELOG.md",
    *sorted(ROOT.glob("docs/**/*.md")),
]
BLOCK = re.compile(
    r'^(<!-- flags only.*\n)?```(\w*)(?: title="(.+)")?\n((?s:.*?))^```', re.MULTILINE
)


class Block(NamedTuple):
    flags_only: str
    language: str
    title: str
    text: str


def blocks_in(page):
    return [Block(*found) for found in BLOCK.findall(page.read_text())]


def program_in(page):
    return "\n".join(b.text for b in blocks_in(page) if b.language == "python" and not b.title)


def commands_in(page, flags_only=False):
    chosen = [b for b in blocks_in(page) if b.language == "sh" and bool(b.flags_only) == flags_only]
    lines = [shlex.split(line, comments=True) for b in chosen for line in b.text.splitlines()]
    return [line for line in lines if line and line[0] in ("zoo", "pytest")]


def each(pages):
    return pytest.mark.parametrize("page", list(pages), ids=lambda page: page.name)


def lay_out_stand_ins(folder):
    """The files that the manual takes its reader to have, and folders named as the hub's models."""
    chat_model(folder / "HuggingFaceTB/SmolLM2-135M")
    chat_model(folder / "HuggingFaceTB/SmolLM2-135M-Instruct")
    shutil.copytree(MEANINGS / "bert", folder / "distilbert/distilbert-base-uncased")
    shutil.copytree(MEANINGS / "resnet", folder / "microsoft/resnet-50")
    coloured_photos(folder / "photos", ("daisy", "rose"))
    json_lines(
        folder / "chats.jsonl", [{"prompt": f"w{i}", "completion": "w7"} for i in range(6, 10)]
    )
    shutil.copytree(MEANINGS / "bert", folder / "sentence-transformers/all-MiniLM-L6-v2")
    (folder / "notes.txt").write_text("w6 w7 w8 " * 1000)
    wavfile.write(folder / "speech.wav", 16_000, np.zeros(16_000, np.int16))


def with_its_marks(page):
    """CI runs the README. The rest take long, and T5 and Whisper have no stand-ins."""
    return page if page.name == "README.md" else pytest.param(page, marks=pytest.mark.hub)


@pytest.mark.ci
@each(with_its_marks(page) for page in PAGES if program_in(page) or commands_in(page))
@pytest.mark.filterwarnings("ignore::UserWarning")  # that a stand-in is too small
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    lay_out_stand_ins(tmp_path)
    for block in blocks_in(page):
        if block.title:
            Path(block.title).write_text(block.text)
    if program := program_in(page):
        Path("example.py").write_text(re.sub(r"(?m)^STEPS = \d+", "STEPS = 20", program))
        result = python("example.py")
        assert result.returncode == 0, result.stderr
    for name, *arguments in commands_in(page):
        if name == "pytest":
            result = python("-m", "pytest", *arguments)
            assert result.returncode == 0, result.stdout
        elif "--import" in arguments:  # which would register a family for all later tests
            command(*arguments)
        else:
            cli(*arguments)


@each(page for page in PAGES if commands_in(page, flags_only=True))
def test_the_other_commands_parse(page, monkeypatch):
    monkeypatch.setattr("zoo._cli.recipes.init_distributed", lambda **_: None)
    monkeypatch.setattr("zoo._cli.recipes.keep_no_programs_by_host", lambda: None)
    for _, name, *arguments in commands_in(page, flags_only=True):
        assert commands.commands[name].make_context(name, arguments).args == []


@each(PAGES[:3])  # `make docs` checks the others
def test_links_lead_somewhere(page):
    targets = re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
    assert [target for target in targets if not (page.parent / target).exists()] == []
