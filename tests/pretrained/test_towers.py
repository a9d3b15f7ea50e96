"""Text models inside larger checkpoints, and tensors that a model does not use."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import zoo
from tests.helpers import TINY, assert_equal


def tensors(folder):
    return load_file(folder / "model.safetensors")


def test_an_export_has_the_towers_and_their_settings(tmp_path):
    source = TINY / "towers-qwen3_5"
    with pytest.warns(UserWarning, match="is a qwen3_5 checkpoint, and zoo runs only its text"):
        model = zoo.from_pretrained(source)
    zoo.save_pretrained(model, tmp_path, dtype="bfloat16")
    before, after = tensors(source), tensors(tmp_path)
    assert before.keys() == after.keys()
    assert all(after[x].tobytes() == before[x].tobytes() for x in before if "visual" in x)
    old, new = (json.loads((x / "config.json").read_text()) for x in (source, tmp_path))
    assert all(new[key] == old[key] for key in ("vision_config", "architectures", "image_token_id"))
    assert new["text_config"]["rope_parameters"] == old["text_config"]["rope_parameters"]


def test_other_towers_are_refused(tmp_path):
    source = shutil.copytree(TINY / "towers-mistral3", tmp_path / "base")
    model, stored = zoo.from_pretrained(source), tensors(source)
    stored["vision_tower.ln_pre.weight"] += 1
    save_file(stored, source / "model.safetensors")
    with pytest.raises(zoo.UsageError, match="other towers"):
        zoo.save_pretrained(model, tmp_path / "out")
    shutil.rmtree(source)
    with pytest.raises(zoo.UsageError, match="text_only"):
        zoo.save_pretrained(model, tmp_path / "out")
    zoo.save_pretrained(model, tmp_path / "out", base=TINY / "towers-mistral3")
    assert tensors(tmp_path / "out").keys() == stored.keys()
    zoo.save_pretrained(model, tmp_path / "text", text_only=True)
    assert_equal(zoo.from_pretrained(tmp_path / "text"), model)
    assert json.loads((tmp_path / "text/config.json").read_text())["model_type"] == "mistral"


def test_fused_experts_and_unused_tensors_come_out_as_they_went_in(tmp_path):
    """The published Qwen3.5 has both."""
    source = shutil.copytree(TINY / "towers-qwen3_5_moe", tmp_path / "base")
    stored = tensors(source) | {"mtp.fc.weight": np.ones((2, 3), "f2")}
    for start in {
        name.partition("experts.")[0] + "experts" for name in stored if "experts." in name
    }:
        gate, up, down = (
            np.stack([stored.pop(f"{start}.{i}.{kind}_proj.weight") for i in range(4)])
            for kind in ("gate", "up", "down")
        )
        stored |= {
            f"{start}.gate_up_proj": np.concatenate([gate, up], 1),
            f"{start}.down_proj": down,
        }
    save_file(stored, source / "model.safetensors")
    model = zoo.from_pretrained(source)
    assert_equal(model, zoo.from_pretrained(TINY / "towers-qwen3_5_moe"))
    zoo.save_pretrained(model, source)
    assert tensors(source).keys() == stored.keys()
    assert all(x.tobytes() == stored[name].tobytes() for name, x in tensors(source).items())
