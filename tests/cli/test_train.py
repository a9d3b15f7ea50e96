import contextlib
import json
import os
import pty
import subprocess
import sys

import pytest

from tests.helpers import cli, command, deep
from zoo._cli.app import run

RECIPE = '''
import dataclasses
import jax, numpy as np, optax, zoo

MESH = "data=3"

@dataclasses.dataclass(frozen=True)
class Config:
    widths: tuple[int, ...] = (8,)
    """How wide it is."""
    rate: float = 0.1
    buggy: bool = False

def build(config):
    def loss(model, batch, key):
        bug = config.buggy * jax.sharding.get_abstract_mesh().size
        return ((zoo.batched(model)(batch["x"]) - 1) ** 2).mean() + bug

    data = {"x": np.linspace(0, 1, 48).reshape(24, 2)}
    return zoo.Recipe(
        lambda key: zoo.models.MLP([2, *config.widths, 1], key=key),
        loss, optax.sgd(config.rate), zoo.data.batches(data, 6, epochs=3), [data],
    )
'''


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "mine.py").write_text(RECIPE)
    (tmp_path / "broken.py").write_text(RECIPE.replace("config.rate", "config.rat"))
    return tmp_path


def metrics(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


@pytest.mark.parametrize(
    ("recipe", "mesh"), [deep("mnist-dp", "data=4"), ("mnist-tp", "data=2,tensor=2")]
)
@pytest.mark.slow
def test_mnist_reaches_98_percent(recipe, mesh, tmp_path):
    printed = command("train", recipe, "--out", tmp_path, XLA_FLAGS="")
    assert f"Mesh {mesh} on 4 virtual CPU devices" in printed and "\x1b" not in printed
    assert ("256x784" in printed) == (recipe == "mnist-tp")
    assert [report["step"] for report in metrics(tmp_path)] == [469, 938, 1407, 1876, 2345]
    assert metrics(tmp_path)[-1]["eval_accuracy"] >= 0.98
    assert (tmp_path / "curves.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_a_users_file_on_a_terminal(folder):
    reader, writer = pty.openpty()
    line = [sys.executable, "-m", "zoo", "train", "mine.py", "--widths", "6,4", "--out", "run"]
    environment, written = {**os.environ, "TERM": "xterm"}, b""
    with subprocess.Popen(line, cwd=folder, stdout=writer, env=environment) as process:
        os.close(writer)
        with contextlib.suppress(OSError):  # how Linux says that a terminal was closed
            while piece := os.read(reader, 2**16):
                written += piece
    os.close(reader)
    assert process.returncode == 0
    shown = written.decode()
    assert "Mesh data=3" in shown and "4x6" in shown and "━" in shown
    first, _, last = metrics(folder / "run")
    assert last["eval_loss"] < first["eval_loss"]
    assert json.loads((folder / "run/run.json").read_text())["config"]["widths"] == [6, 4]


def test_one_device_gets_the_weights_size_in_place_of_their_table(folder):
    printed = cli("train", folder / "mine.py", "--mesh", "data=1", "--out", folder / "run")
    size = 4 * (2 * 8 + 8 + 8 * 1 + 1)
    assert f"Weights: {size} B" in printed and "layers.0.weight" not in printed


@pytest.mark.slow
def test_check(folder):
    printed = command("check", "mine.py", "--cpu-devices", "2", cwd=folder)
    assert all(word in printed for word in ("data=2", "fsdp=2", "tensor=2", "Passed on 3 meshes"))
    printed = command("check", "mine.py", "--mesh", "data=2", "--buggy", cwd=folder, code=1)
    assert "FAILED: The loss is wrong on data=2, in the forward pass" in printed
    assert "  mine.py:" in printed and "On the mesh data=2 at step 1, the loss differs" in printed


@pytest.mark.slow
def test_devices_and_help(folder):
    assert "device 2" in command("devices", "--cpu-devices", "3")
    assert "How wide it is." in cli("train", folder / "mine.py", "--help")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("nothing", "neither a recipe"),
        ("broken.py", "broken.py, line 22: AttributeError"),
        ("mine.py --mesh model=2", "Write it as data=2,tensor=2"),
        ("mine.py --mesh data=9 --cpu-devices 8", "needs 9 devices, but there are 8"),
        ("mine.py --widths 3,x", "not a valid integer"),
        ("mine.py --rate 1e30", "at step"),
        ("mine.py --out .", "nothing is overwritten"),
    ],
)
def test_a_mistake_prints_one_message(folder, arguments, message, monkeypatch, capsys):
    monkeypatch.chdir(folder)
    assert run(["train", *arguments.split()]) == 2
    printed = capsys.readouterr().err
    assert message in printed and "Traceback" not in printed
