"""Nothing from a file reaches the terminal as a command."""

import shutil

import numpy as np
import pytest
from rich.console import Console

import zoo
from tests.files import MEANINGS, edit_json, json_lines
from tests.helpers import TINY
from zoo._cli.app import run
from zoo._cli.display import confusion_table, draw_curves
from zoo._tasks.text import Text

COMMANDS = "\x1b]0;title\x07\x9b2J\rover"
SHOWN = r"\x1b]0;title\x07\x9b2J\rover"


def test_warnings_and_errors(tmp_path):
    folder = shutil.copytree(TINY / "llama", tmp_path / "model")
    edit_json(folder / "config.json", **{COMMANDS: 1})
    with pytest.warns(UserWarning) as caught:
        zoo.from_pretrained(folder)
    assert SHOWN in str(caught[0].message)
    with pytest.raises(zoo.UsageError) as refusal:
        zoo.data.TextFormat().classes_in([{COMMANDS: 1}])
    assert SHOWN.lower() in str(refusal.value)


def test_tables(capsys):
    Console(width=200).print(confusion_table([[1]], [COMMANDS]))
    zoo.show({"\x1b[2J": np.ones(2)})
    printed = capsys.readouterr().out
    assert SHOWN in printed and r"\x1b[2J" in printed and "\x1b" not in printed


def test_predictions(tmp_path, capsys):
    folder = shutil.copytree(MEANINGS / "bert", tmp_path / "model")
    count = zoo.from_pretrained(folder).config.num_classes
    edit_json(folder / "config.json", id2label={i: f"{i}{COMMANDS}" for i in range(count)})
    table = json_lines(tmp_path / "a.jsonl", [{"id": COMMANDS, "text": f"anna\r\n{COMMANDS}"}])
    line = ["predict", str(folder), str(table), "--top-k", "1"]
    assert run(line) == 0
    printed = capsys.readouterr().out
    assert printed.count(SHOWN) == 3 and "anna\r\n" in printed
    assert run([*line, "--raw"]) == 0  # into a file or a pipe
    assert capsys.readouterr().out.count(COMMANDS) == 3


def test_generated_text(monkeypatch, capsys):
    monkeypatch.setattr(Text, "generate", lambda _, loaded, prompt, write, **__: write(COMMANDS))
    assert run(["generate", str(MEANINGS / "llama"), "w6"]) == 0
    assert capsys.readouterr().out == SHOWN + "\n"


def test_a_name_in_the_curves_is_no_formula():
    assert draw_curves([{"step": 1, "train_loss": 1, r"eval_$\x$": 1}], [], r"$\y$").startswith(
        b"\x89"
    )
