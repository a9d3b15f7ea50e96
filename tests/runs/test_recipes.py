"""The recipes images and text, and what is done with their runs. In this process, for speed."""

import csv
import json
import shutil
import sys

import numpy as np
import pytest

import zoo
from tests import files
from tests.helpers import TINY, assert_equal, cli, deep
from zoo._cli.spreadsheet import as_text
from zoo._runs.trained import Trained


def train(recipe, out, *flags):
    cli("train", recipe, "--out", out, "--mesh", "data=1", *flags)
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def predicted(*arguments):
    header, *rows = csv.reader(cli("predict", *arguments).splitlines())
    assert header == ["id", "label", "probability"]
    return rows


@pytest.mark.slow
def test_images_then_predict_without_the_data(tmp_path):
    data = files.coloured_photos(tmp_path / "data", ["007", "=green", "red"], 10)
    flags = ["--data", data, "--image-size", 8, "--epochs", 4, "--batch-size", 9]
    assert train("images", tmp_path / "run", *flags)[-1]["eval_accuracy"] == 1
    printed = cli("train", "images", "--out", tmp_path / "run", "--mesh", "data=1", *flags)
    assert f"Training on 27 images from {data} (train), in 3 classes (007, =green, red)" in printed
    moved = data.rename(tmp_path / "moved")
    records = files.framed(
        [files.example({"image": (moved / "red/0.JPG").read_bytes(), "id": b"12e4"})]
    )
    inputs = moved / "007/1.JPG", moved / "=green", files.write(tmp_path / "a.tfrec", records)
    rows = predicted(tmp_path / "run", *inputs, "--mesh", "data=2,tensor=2")
    assert [row[1] for row in rows] == ["'007", *["'=green"] * 10, "red"]
    assert (rows[0][0], rows[-1][0]) == (str(inputs[0]), "'12e4")
    assert all(1 / 3 < float(row[2]) <= 1 for row in rows)


@pytest.mark.parametrize(
    "cell",
    ["=1+1", "+1", "-a", "@b", " =1", "007", "1e5", "3-4", "Mar 1", "TRUE", "1.50", "9" * 16],
)
def test_cells_that_a_spreadsheet_would_alter(cell):
    assert as_text(cell) == f"'{cell}"


def test_cells_that_it_would_not():
    cells = ["7", "daisy", "252d840db", "0012.jpg", "may"]
    assert list(map(as_text, cells)) == cells


@pytest.mark.parametrize(("family", "freeze"), [("resnet", True), ("resnet", False), ("vit", True)])
@pytest.mark.slow
def test_a_checkpoint_gets_a_new_head(tmp_path, family, freeze):
    base = shutil.copytree(TINY / family, tmp_path / "base")
    (base / "preprocessor_config.json").write_text('{"size": {"height": 32, "width": 32}}')
    flags = [
        "--data",
        files.coloured_photos(tmp_path / "data"),
        "--pretrained",
        base,
        "--image-size",
        16,
    ]
    reports = train("images", tmp_path / "run", *flags, *["--freeze"] * freeze)
    assert reports[-1]["train_loss"] < reports[1]["train_loss"]
    cli("export", tmp_path / "run", tmp_path / "out")
    old, new = zoo.from_pretrained(base), zoo.from_pretrained(tmp_path / "out")
    assert new.config.labels == ("blue", "green", "red")
    assert getattr(new.config, "image_size", 16) == 16
    before, after = (m.stem.norm.mean if family == "resnet" else m.class_token for m in (old, new))
    assert np.array_equal(before, after) == freeze
    assert predicted(tmp_path / "out", tmp_path / "data") == predicted(
        tmp_path / "run", tmp_path / "data"
    )


@pytest.mark.parametrize("model", ["cnn", deep("resnet"), deep("vit")])
@pytest.mark.slow
def test_192_pixels_and_104_classes(tmp_path, model):
    data = files.write(tmp_path / "a.tfrec", files.tfrecords([103, 0]))
    flags = ["--data", data, "--model", model, "--image-size", 192, "--epochs", 1]
    assert 2 < train("images", tmp_path / "run", *flags)[0]["train_loss"] < 8
    assert len(json.loads((tmp_path / "run/run.json").read_text())["classes"]) == 104


@pytest.mark.slow
def test_text_from_scratch_then_lora_on_its_export(tmp_path):
    flags = ["--context", 16, "--steps", 150, "--learning-rate", 0.01]
    sizes = ["--layers", 1, "--width", 32, *flags]
    data = files.write(tmp_path / "a.txt", "abcdefg " * 200)
    assert train("text", tmp_path / "run", "--data", data, *sizes)[-1]["eval_loss"] < 0.05
    assert cli("generate", tmp_path / "run", "cde", "--max-new-tokens", 6) == "cdefg abc\n"
    cli("export", tmp_path / "run", base := tmp_path / "base")
    settings = {"eos_token": {"content": "g"}, "model_max_length": 16}
    (base / "tokenizer_config.json").write_text(json.dumps(settings))
    (base / "chat_template.jinja").write_text("{{ messages }}")
    data = files.write(tmp_path / "b.txt", "gfedcba " * 200)
    train(
        "text", tmp_path / "tuned", "--data", data, "--pretrained", base, "--lora-rank", 8, *flags
    )
    cli("export", tmp_path / "tuned", out := tmp_path / "out")
    assert json.loads((out / "tokenizer_config.json").read_text()).items() > {
        ("eos_token", "g"),
        ("model_max_length", 16),
        ("chat_template", "{{ messages }}"),
    }
    assert len({path.stat().st_mode for path in out.iterdir()}) == 1
    for source in (tmp_path / "tuned", out):
        assert cli("generate", source, "edc", "--max-new-tokens", 6) == "edcba gfe\n"
    assert_equal(zoo.from_pretrained(out).embedding, zoo.from_pretrained(base).embedding)


@pytest.mark.slow
def test_a_failed_start_is_replaced_but_other_characters_are_refused(tmp_path):
    data, out = files.write(tmp_path / "a.txt", "abc " * 50), tmp_path / "run"
    flags = ["--data", data, "--layers", 1, "--width", 8, "--context", 4, "--steps", 4]
    with pytest.raises(FloatingPointError):
        train("text", out, *flags, "--learning-rate", 1e30)
    assert train("text", out, *flags)[-1]["step"] == 4
    with pytest.raises(ValueError, match=r"learning_rate was unset and is 0\.1"):
        train("text", out, *flags, "--learning-rate", 0.1)
    files.write(data, "a#c " + "abc " * 49)
    with pytest.raises(ValueError, match="characters or tokens have changed"):
        train("text", out, *flags)


@pytest.mark.parametrize("line", ["text --layers 2", "text --dropout 0.1", "images --model vit"])
def test_flags_that_a_checkpoint_would_override(line):
    with pytest.raises(ValueError, match=f"Leave out {line.split()[1]}"):
        cli("train", *line.split(), "--data", "a", "--pretrained", TINY / "gpt2")


@pytest.mark.slow
def test_a_run_of_format_1_predicts_and_resumes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    old = shutil.copytree(TINY.parent / "run-format-1", tmp_path / "run")
    files.write(tmp_path / "digits.csv", files.csv())
    assert len(predicted(old, "digits.csv")) == 12
    before = (old / "metrics.jsonl").read_text()
    train("mnist-dp", old, "--data", "digits.csv", "--hidden", 8, "--epochs", 1, "--batch-size", 4)
    assert (old / "metrics.jsonl").read_text() == before


OWN = """
import dataclasses, pathlib, equinox as eqx, jax.numpy as jnp, optax, zoo

@dataclasses.dataclass(frozen=True)
class Config:
    folder: pathlib.Path

def build(config):
    images, source = zoo.data.ImageFormat(6, 6, 1), zoo.data.load(config.folder / "a.csv")
    return zoo.Recipe(
        lambda key: eqx.nn.Sequential([eqx.nn.Lambda(jnp.ravel), eqx.nn.Linear(36, 3, key=key)]),
        lambda m, b, key: zoo.losses.classification(zoo.batched(m)(images(b["image"])), b["label"]),
        optax.adam(0.1), zoo.data.batches(source, 12, epochs=60), eval_every=60, images=images,
    )
"""


@pytest.mark.slow
def test_predict_with_a_model_of_ones_own_from_elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(files.write(tmp_path / "data/a.csv", files.csv()).parents[1])
    train(recipe := files.write(tmp_path / "own.py", OWN), tmp_path / "run", "--folder", "data")
    files.write(recipe, OWN.replace("0.1", "0.2"))
    with pytest.raises(ValueError, match=r"own\.py has changed.*copy it over"):
        train(recipe, tmp_path / "run", "--folder", "data")
    recipe.unlink()
    monkeypatch.chdir("data")
    assert [int(row[1]) for row in predicted("../run", "a.csv")] == files.LABELS.tolist()


STATEFUL = """
import dataclasses, equinox as eqx, jax.numpy as jnp, optax, zoo
from beside_the_recipe import Config

class Net(eqx.Module):
    norm: eqx.nn.BatchNorm
    head: eqx.nn.Linear

    def __call__(self, image, statistics):
        x, statistics = self.norm(image.ravel() + 5, statistics)
        return self.head(x), statistics

def build(config):
    def make(key):
        norm = eqx.nn.BatchNorm(36, "batch", momentum=0.5, mode="batch")
        return Net(norm, eqx.nn.Linear(36, 3, key=key))

    def loss(model, batch, key, state):
        logits, state = zoo.batched(model)(images(batch["image"]), state)
        return zoo.losses.classification(logits, batch["label"], state=state)

    images = zoo.data.ImageFormat(6, 6, 1)
    batches = zoo.data.batches(zoo.data.load("a.csv"), 12, epochs=60)
    return zoo.Recipe(
        eqx.nn.make_with_state(make), loss, optax.adam(0.1), batches, eval_every=60, images=images
    )
"""


@pytest.mark.slow
def test_predict_with_a_model_that_has_state(tmp_path, monkeypatch):
    monkeypatch.chdir(files.write(tmp_path / "a.csv", files.csv()).parent)
    config = "import dataclasses\nConfig = dataclasses.make_dataclass('Config', [])"
    beside = files.write(tmp_path / "beside_the_recipe.py", config)
    train(files.write(tmp_path / "stateful.py", STATEFUL), tmp_path / "run")
    assert [int(row[1]) for row in predicted("run", "a.csv")] == files.LABELS.tolist()
    beside.unlink()
    del sys.modules["beside_the_recipe"]
    with pytest.raises(ValueError, match=r"No module named 'beside_the_recipe'\. Put"):
        predicted("run", "a.csv")


def test_a_run_directory_may_have_its_recipes_name(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files.write(tmp_path / "text/run.json", "{}")
    assert "--lora-rank" in cli("train", "text", "--help")


@pytest.mark.slow
def test_predict_takes_a_schedule_free_runs_average(tmp_path, monkeypatch):
    monkeypatch.chdir(files.write(tmp_path / "data/a.csv", files.csv()).parents[1])
    source = OWN.replace("optax.adam(0.1)", "optax.contrib.schedule_free_sgd(1.0, b1=0.5)")
    source = source.replace("epochs=60)", "epochs=3), zoo.data.batches(source, 12)")
    reports = train(files.write(tmp_path / "own.py", source), tmp_path / "run", "--folder", "data")
    model = Trained("run", zoo.make_mesh(data=1)).model
    logits = zoo.batched(model)(np.float32(files.PIXELS) / 255)
    loss = zoo.losses.classification(logits, files.LABELS).value
    assert loss == pytest.approx(reports[-1]["eval_loss"], rel=1e-4)
