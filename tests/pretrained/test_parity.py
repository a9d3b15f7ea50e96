"""Every family against transformers: on tiny random checkpoints, and with -m hub on real ones."""

import dataclasses
import json
import os

import equinox as eqx
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file

import zoo
from tests.helpers import (
    CHECKPOINTS,
    TINY,
    assert_close,
    assert_equal,
    cli,
    forward,
    mesh,
    recorded,
    script,
    slow,
    unpadded,
)
from zoo._base import with_fields
from zoo.models._formats.registry import families

HUB = sorted(path.stem.replace("--", "/") for path in (TINY.parent / "hub").iterdir())


def tensors_in(folder):
    files = map(load_file, folder.glob("*.safetensors"))
    return {name: x for file in files for name, x in file.items()}


def test_every_model_type_has_a_fixture():
    kinds = {json.loads(path.read_text())["model_type"] for path in TINY.glob("*/config.json")}
    assert kinds == {
        kind for family in families() for kind in (*family.model_types, *family.wrapped_in)
    }


QUICK = ("bert", "clip", "gpt2", "llama", "resnet", "vit")


@pytest.mark.parametrize("name", [name if name in QUICK else slow(name) for name in CHECKPOINTS])
def test_outputs_match_and_export_is_exact(name, tmp_path):
    inputs, options, record = recorded(TINY / name / "io.npz")
    on = mesh(data=2, fsdp=2, tensor=2)
    model = zoo.from_pretrained(TINY / name, on)
    assert any(not x.is_fully_replicated for x in jax.tree.leaves(eqx.filter(model, eqx.is_array)))
    found = forward(model, inputs, on, **options)
    assert_close(unpadded(found, options), unpadded(record["outputs"], options), atol=2e-5)
    if "generated" in record:
        mask = options.get("mask") if "decoder_tokens" in options else None
        assert_equal(zoo.generate(model, inputs, 8, mask, eos_id=[]), record["generated"][:, :8])

    zoo.save_pretrained(model, tmp_path, max_file_bytes=20_000)
    written, original = tensors_in(tmp_path), tensors_in(TINY / name)
    assert written.keys() == original.keys()
    assert all(written[key].tobytes() == original[key].tobytes() for key in original)
    again = zoo.from_pretrained(tmp_path)
    assert_equal(again, model)
    assert getattr(again.config, "rotary", None) == getattr(model.config, "rotary", None)


@pytest.mark.hub
@pytest.mark.filterwarnings("ignore:Left out a head", "ignore:The checkpoint recommends")
@pytest.mark.parametrize("name", HUB)
def test_real_checkpoints(name):
    inputs, options, record = recorded(TINY.parent / "hub" / f"{name.replace('/', '--')}.npz")
    on = mesh(tensor=3 if "SmolLM2" in name else 2)
    in_float64 = record["outputs"].dtype == np.float64  # where outputs are too large for float32
    with jax.enable_x64(in_float64):
        model = zoo.from_pretrained(name, on, record["outputs"].dtype.name)
        found = np.array(forward(model, inputs, on, **options))[..., :: record["stride"]]
    print(f"{name}: {np.abs(found - record['outputs']).max():.1e}")
    assert_close(found, record["outputs"], rtol=0, atol=1e-3)
    if "generated" in record:
        model = zoo.from_pretrained(name, on) if in_float64 else model
        # The record is plainly greedy: no end token, and none of the settings in `extras`.
        plain = dataclasses.replace(model.config, extras=type(model.config).extras)
        found = zoo.generate(with_fields(model, config=plain), inputs, 16, eos_id=[])
        assert_equal(found, record["generated"])


@pytest.mark.hub
def test_the_generate_command():
    printed = cli(
        "generate", "HuggingFaceTB/SmolLM2-135M", "The capital of France is", "--mesh", "tensor=3"
    )
    assert "The capital of France is the capital of the country" in printed
    printed = cli(
        "generate", "google-t5/t5-small", "translate English to German: The house is small."
    )
    assert printed == "Das Haus ist klein.\n"


@pytest.mark.hub
@pytest.mark.skipif(not os.path.exists("/proc/self/status"), reason="reads Linux's figures")
def test_loading_needs_little_more_memory_than_the_weights():
    source = """
import re, jax, huggingface_hub.file_download, zoo
zoo.use_cpu_devices(4)
mesh = zoo.make_mesh(tensor=4)
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1]) * 1024
before = peak()
model = zoo.from_pretrained("openai-community/gpt2", mesh)
arrays = [x for x in jax.tree.leaves(model) if isinstance(x, jax.Array)]
print((peak() - before) / sum(s.data.nbytes for x in arrays for s in x.addressable_shards))
"""
    print(ratio := float(script(source)))
    assert 0.9 < ratio < 1.5
