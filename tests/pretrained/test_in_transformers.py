"""Exports and defaults, against transformers itself, which runs in TRANSFORMERS_PYTHON."""

import dataclasses
import json
import re
import shutil

import equinox as eqx
import jax
import numpy as np
import pytest

import zoo
from tests import files
from tests.helpers import (
    CHECKPOINTS,
    KEY,
    TINY,
    cli,
    forward,
    in_transformers,
    needs_transformers,
    recorded,
    unpadded,
)
from tests.pretrained.test_behaviour import CHECKPOINTS as MEANINGS
from tests.pretrained.test_behaviour import RECIPE
from zoo.models._formats.registry import families

pytestmark = [pytest.mark.slow, needs_transformers]

YARN = zoo.nn.Rotary(100.0, 4.0, 0.25, 2.0, 10, scaling="yarn", amplitude=1.2)
OTHER_OPTIONS = {
    "llama": [{"rotary": YARN}],
    "gpt_neox": [{"parallel": False, "attention_bias": False, "tie_embeddings": True}],
    "qwen3_moe": [{"normalise_top_k": True, "dense_layers": (1,), "sliding_window": 3}],
    "deepseek_v3": [{"query_rank": None, "interleaved": False, "attention_bias": True}],
    "modernbert": [{"pooling": "cls", "rotary": YARN, "attention_bias": True, "pooler_bias": True}],
    "dinov2": [{"num_classes": None, "gated": False, "intermediate_size": 32}],
    "convnext": [{"num_classes": None, "layer_scale": 0.0}],
}


def variants():
    """Each tiny checkpoint's name and config; and those with other heads and options."""
    for name in CHECKPOINTS:
        loaded = eqx.filter_eval_shape(zoo.from_pretrained, TINY / name)
        config, changes = loaded.config, [{}, *OTHER_OPTIONS.get(name, [])]
        if "classify" in vars(config) and name != "bert-classifier":
            heads = [(None, "sequence"), (3, "sequence"), (3, "tokens")]
            changes[:1] = [{"num_classes": count, "classify": kind} for count, kind in heads]
        for change in changes:
            yield name, type(loaded), dataclasses.replace(config, extras=None, **change)


def test_transformers_loads_what_we_write(tmp_path):
    """From scratch, so that nothing carries over from a file that transformers wrote."""
    expected = {}
    for i, (name, cls, config) in enumerate(variants()):
        model = zoo.testing.with_random_weights(eqx.filter_eval_shape(cls, config, key=KEY))
        zoo.save_pretrained(model, folder := tmp_path / f"{i}-{name}", max_file_bytes=30_000)
        inputs, options, _ = recorded(shutil.copy(TINY / name / "io.npz", folder))
        expected[folder] = forward(eqx.nn.inference_mode(model), inputs, **options), options
    in_transformers("run", *expected)
    for folder, (ours, options) in expected.items():
        theirs = unpadded(np.load(folder / "outputs.npy"), options)
        np.testing.assert_allclose(theirs, unpadded(ours, options), 1e-5, 1e-4, False, folder.name)


def dropouts_of(model, inputs, options, monkeypatch):
    """Each one's rate and size, as often as it runs."""
    found = []

    def note(layer, x, *, key=None, inference=None):
        if layer.p and not layer.inference:
            jax.debug.callback(lambda _: found.append([round(layer.p, 4), x.size]), x)
        return x

    monkeypatch.setattr(eqx.nn.Dropout, "__call__", note)
    inputs, options = jax.tree.map(lambda x: x[0], (inputs, options))
    model = eqx.nn.inference_mode(model, False)
    jax.block_until_ready(jax.jit(lambda: model(inputs, **options, key=KEY))())
    jax.effects_barrier()
    return sorted(found)


def test_dropout_is_where_transformers_has_it(tmp_path, monkeypatch):
    """Each of a config's rates gets a value of its own."""
    names = [name for name in CHECKPOINTS if not name.startswith(("resnet", "convnext"))]
    for name in names:
        file = shutil.copytree(TINY / name, tmp_path / name) / "config.json"
        stored = json.loads(file.read_text())
        for part in (stored, stored.get("text_config", {}), stored.get("vision_config", {})):
            rates = [key for key in part if re.search("dropout|pdrop", key)]
            part.update({key: 0.1 + i / 100 for i, key in enumerate(rates)})
        file.write_text(json.dumps(stored))
    expected = in_transformers("dropouts", *(tmp_path / name for name in names))
    found = {}
    for name in names:
        inputs, options, _ = recorded(TINY / name / "io.npz")
        model = zoo.from_pretrained(tmp_path / name)
        found[name] = dropouts_of(model, inputs, options, monkeypatch)
    assert found == dict(zip(names, map(sorted, expected), strict=True))


def test_every_setting_is_known_and_an_absent_one_has_its_default(tmp_path):
    kinds = [kind for family in families() for kind in family.model_types]
    for kind, stored in in_transformers("defaults", *kinds).items():
        configs = []
        for contents in (stored, {"model_type": kind}):
            (tmp_path / "config.json").write_text(json.dumps(contents))
            config = eqx.filter_eval_shape(zoo.from_pretrained, tmp_path).config
            family = next(family for family in families() if kind in family.model_types)
            configs.append(family.write_config(config))
        assert configs[0] == configs[1], kind


def test_exported_runs_mean_the_same(tmp_path):
    (tmp_path / "pairs.py").write_text(RECIPE)
    (tmp_path / "words.txt").write_text("w5 w6 w7\n" * 100)
    photos, photo = files.coloured_photos(tmp_path / "photos"), MEANINGS / "wide.png"
    images = ["images", "--data", photos, "--epochs", 1, "--learning-rate", 0.01]
    text = ["text", "--data", tmp_path / "words.txt", "--steps", 1, "--context", 8]
    runs = {
        "pairs": [tmp_path / "pairs.py", "--pretrained", MEANINGS / "bert"],
        "text": [*text, "--pretrained", MEANINGS / "llama"],
        "squashed": [*images, "--pretrained", MEANINGS / "vit"],
        "resized": [*images, "--pretrained", MEANINGS / "resnet", "--image-size", 24],
        "cropped": [*images, "--model", "vit", "--image-size", 8],
    }
    for name, flags in runs.items():
        cli("train", *flags, "--mesh", "data=1", "--out", tmp_path / "runs" / name)
        cli("export", tmp_path / "runs" / name, tmp_path / name)
    *found, original = in_transformers(
        "use", photo, *(tmp_path / name for name in runs), MEANINGS / "bert"
    )
    found = dict(zip(runs, found, strict=True))

    assert found.pop("pairs") == pytest.approx(original, abs=1e-5)
    ours = cli("generate", tmp_path / "runs/text", "w5 w6 w7", "--max-new-tokens", 10)
    assert found.pop("text") == ours.strip() and len(ours.split()) < 13
    for name, probabilities in found.items():
        row = cli("predict", tmp_path / "runs" / name, photo).splitlines()[1].split(",")
        assert max(probabilities) == pytest.approx(float(row[2]), abs=2e-4), name
