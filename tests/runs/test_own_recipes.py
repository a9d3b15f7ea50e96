"""A run of a user's own recipe: whose code runs, and what it takes to go on with it."""

import importlib.util
import json
import os
import py_compile
import shutil
import sys
from pathlib import Path

import pytest

import zoo
from tests import files
from tests.files import chat_model, json_lines
from tests.helpers import KEY, TINY, cli
from zoo._checkpoint.folder import steps_in
from zoo._runs.directory import new_run_directory
from zoo._runs.recipe import import_file
from zoo.models._formats import registry

RECIPE = """
import dataclasses, os, equinox as eqx, jax.numpy as jnp, optax, zoo

with open(os.environ["RAN"], "a") as file:
    file.write("ran")
try:
    import a_module_that_may_be_absent
except ImportError:
    pass

MESH = "data=1"

@dataclasses.dataclass(frozen=True)
class Config:
    steps: int = 2
    eval_every: int = 1
    remat: bool = False
    rate: float = 0.1
    pretrained: str | None = None

def make_model(key, *base):
    return eqx.nn.Sequential([eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(36, 3, key=key)])

def build(config):
    images, source = zoo.data.ImageFormat(6, 6, 1), zoo.data.load("a.csv")
    return zoo.Recipe(
        make_model,
        lambda m, b, key: zoo.losses.classification(zoo.batched(m)(images(b["image"])), b["label"]),
        optax.sgd(config.rate), zoo.data.batches(source, 12, epochs=None), steps=config.steps,
        eval_every=config.eval_every, images=images, pretrained=config.pretrained,
    )
"""


@pytest.fixture(autouse=True)
def ran(tmp_path, monkeypatch):
    """A file that appears whenever the recipe's code runs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr("zoo._cli.train.draw_curves", lambda *_: b"")  # which takes long
    monkeypatch.setenv("RAN", str(tmp_path / "ran"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    files.write(tmp_path / "a.csv", files.csv())
    files.write(tmp_path / "own.py", RECIPE)
    return tmp_path / "ran"


def train(*flags):
    return cli("train", "own.py", "--out", "run", *flags)


def predict(run="run", *flags):
    return cli("predict", run, "a.csv", *flags)


def test_a_strangers_recipe_runs_only_with_the_flag(ran, tmp_path):
    train()
    expected = predict()
    ran.unlink()
    shutil.rmtree(tmp_path / "state")  # as on another user's machine
    files.write(tmp_path / "run/tokenizer.json", files.letters().definition)
    files.write(tmp_path / "run/chat_template.jinja", files.TURNS)
    for line in (
        "predict run a.csv",
        "predict run/checkpoints/2 a.csv",
        "generate run a",
        "chat run a",
        "export run out",
        "train text --data a.csv --pretrained run",
        "explain text --data a.csv --pretrained run",
    ):
        with pytest.raises(zoo.UsageError, match=r"recipe\.py.*--trust-code"):
            cli(*line.split())
    assert not ran.exists()
    assert predict("run", "--trust-code") == expected
    with pytest.raises(zoo.UsageError, match="no Hugging Face form"):
        cli("train", "text", "--data", "a.csv", "--pretrained", "run", "--trust-code")
    train()  # repeating one's own command shows whose it is
    assert predict() == expected


def test_ones_own_run_may_move_but_lends_its_trust_to_nothing_else(ran, tmp_path):
    train()
    expected, moved = predict(), (tmp_path / "run").rename(tmp_path / "moved")
    planted = files.write(moved / "a_module_that_may_be_absent.py", "raise SystemError")
    unchecked = py_compile.PycInvalidationMode.UNCHECKED_HASH
    cached = importlib.util.cache_from_source(moved / "recipe.py")
    py_compile.compile(planted, cached, invalidation_mode=unchecked)
    assert predict("moved") == expected
    record = json.loads((moved / "run.json").read_text())
    for changes in (
        {"recipe": str(moved / "own.py")},
        {"working_directory": str(moved)},
        {"config": record["config"] | {"rate": 1}},
    ):
        (moved / "run.json").write_text(json.dumps(record | changes))
        with pytest.raises(zoo.UsageError, match="--trust-code"):
            predict("moved")
    (moved / "run.json").write_text(json.dumps(record))
    files.write(moved / "recipe.py", RECIPE + "raise SystemError")
    with pytest.raises(zoo.UsageError, match="--trust-code"):
        predict("moved")


def test_flags_that_change_no_weight_may_change():
    train()
    assert "Resuming" in train("--steps", 4, "--remat", "--eval-every", 2)
    with pytest.raises(zoo.UsageError, match=r"rate was 0\.1"):
        train("--steps", 4, "--rate", 0.2)
    assert len(predict().splitlines()) == 13


def test_it_outlives_its_base(tmp_path):
    shutil.copytree(TINY / "llama", "base")
    train("--pretrained", "base")
    shutil.rmtree("base")
    train("--pretrained", "base", "--steps", 4)
    assert steps_in(tmp_path / "run/checkpoints") == [2, 3, 4]
    assert len(predict().splitlines()) == 13


def test_a_cut_log_is_mended_and_a_damaged_one_is_named(tmp_path):
    train()
    whole = (log := tmp_path / "run/metrics.jsonl").read_text()
    log.write_text(whole[:-8])
    train("--steps", 3)
    assert [json.loads(line)["step"] for line in log.read_text().splitlines()] == [1, 3]
    log.write_text("a note\n" + whole)
    with pytest.raises(zoo.UsageError, match=r"metrics\.jsonl, line 1,"):
        train("--steps", 4)
    assert log.read_text() == "a note\n" + whole


def test_a_corrupt_checkpoint_is_not_passed_over(tmp_path):
    train()
    (tmp_path / "run/checkpoints/2/manifest/metadata").write_text("{")
    for line in ("predict run a.csv", "export run out", "export run/checkpoints out"):
        with pytest.raises(zoo.UsageError, match=r"2 is corrupt.*name \S+checkpoints/1"):
            cli(*line.split())
    assert not os.path.exists("out") and predict("run/checkpoints/1")


@pytest.mark.parametrize(
    "changes",
    [
        {"config": None},
        {"format": "2"},
        {"base": {"name": 1}},
        {"model": {"family": "Llama", "config": {"num_layers": 10**8}, "adapters": {}}},
        {"model": {"family": "os", "config": {}}},
    ],
)
def test_a_damaged_record_is_named(tmp_path, changes):
    record = {"format": 2, "recipe": "text", "config": {}} | changes
    files.write(tmp_path / "run/run.json", json.dumps(record))
    with pytest.raises(zoo.UsageError, match=r"run\.json"):
        cli("export", "run", "out")


def test_runs_that_start_in_one_second_get_a_folder_each(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1_800_000_000.0)
    first, second, third = (new_run_directory("own.py").name for _ in range(3))
    assert (second, third) == (f"{first}-2", f"{first}-3")


@pytest.mark.ci
def test_a_copy_of_the_chat_recipe_is_a_chat(tmp_path):
    (chat_model(tmp_path / "base") / "generation_config.json").write_text('{"eos_token_id": 2}')
    recipe = shutil.copy(Path(zoo.__file__).parent / "recipes/chat.py", tmp_path / "mine.py")
    cli("train", recipe, *chat_flags(tmp_path))
    assert json.loads((tmp_path / "run/run.json").read_text())["task"] == "chat"
    cli("export", tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["eos_token_id"] == [2, 22]
    with pytest.raises(zoo.UsageError, match="answers messages, but zoo predict takes"):
        cli("predict", tmp_path / "run", tmp_path / "chats.jsonl")


def chat_flags(folder):
    json_lines(
        folder / "chats.jsonl", [{"prompt": f"w{i}", "completion": "w7"} for i in range(6, 16)]
    )
    inputs = ["--data", folder / "chats.jsonl", "--pretrained", folder / "base"]
    return [*inputs, "--length", 16, "--steps", 1, "--out", folder / "run"]


FAMILY = """
import dataclasses
import zoo
from zoo import nn

@dataclasses.dataclass(frozen=True)
class Sizes:
    vocab_size: int = 53
    max_length: int = 32
    remat: bool = False

class Mine(zoo.models.AbstractLanguageModel):
    def __init__(self, config, *, key):
        def block(key):
            return nn.Block(nn.Attention(8, 2, causal=True, key=key), nn.RMSNorm(8), None, None)
        self.embedding = nn.Embedding(config.vocab_size, 8, key=key)
        self.blocks = nn.Stack(block, 1, remat=config.remat, key=key)
        self.norm, self.head, self.config = nn.RMSNorm(8), None, config

PARTS = ["feed_forward", *(f"attention.{n}" for n in ("query", "key", "value", "output"))]
NAMES = {f"blocks.layers.{part}": "h.{}." + part for part in PARTS}
zoo.models.register_family(zoo.models.Family(
    model=Mine,
    model_types=("mine",),
    read_config=lambda stored, tensors: Sizes(),
    write_config=lambda config: {"model_type": "mine"},
    names=lambda config: NAMES | {"embedding": "table", "norm": "norm"},
))
"""


@pytest.mark.slow
def test_a_run_of_a_registered_family_opens(tmp_path, monkeypatch):
    monkeypatch.setattr(registry, "_by_type", dict(registry._by_type))
    (tmp_path / "family.py").write_text(FAMILY)
    mine, ours = import_file(str(tmp_path / "family.py")), dict(registry._by_type)
    zoo.save_pretrained(mine.Mine(mine.Sizes(), key=KEY), tmp_path / "base")
    for file in chat_model(tmp_path / "llama").iterdir():
        if file.name.startswith(("tokenizer", "chat_template")):
            shutil.copy(file, tmp_path / "base")
    cli("train", "chat", *chat_flags(tmp_path), "--remat")
    record = json.loads((file := tmp_path / "run/run.json").read_text())
    answer = cli("chat", tmp_path / "run", "w6", "--max-new-tokens", 2)

    file.write_text(json.dumps(record | {"model": None, "task": None}))  # as a release wrote it
    assert cli("chat", tmp_path / "run", "w6", "--max-new-tokens", 2) == answer

    file.write_text(json.dumps(record))
    (tmp_path / "chats.jsonl").unlink()
    cli("export", tmp_path / "run", tmp_path / "out")
    assert json.loads((tmp_path / "out/config.json").read_text())["model_type"] == "mine"
    del ours["mine"]
    monkeypatch.setattr(registry, "_by_type", ours)
    with pytest.raises(zoo.UsageError, match=r"family Mine, which is not registered.*--import"):
        cli("chat", tmp_path / "run", "w6")
