"""Checkpoints that are stored quantised."""

import json
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file

import zoo
from tests.helpers import (
    TINY,
    assert_equal,
    mesh,
    random_model,
)

_NAMES = {"float32": "F32", "uint8": "U8", "float8_e4m3fn": "F8_E4M3"}


def write(folder, source, tensors, settings):
    shutil.copytree(source, folder)
    header, at = {}, 0
    for name, x in tensors.items():
        header[name] = {"dtype": _NAMES[x.dtype.name], "shape": x.shape}
        header[name]["data_offsets"], at = [at, at + x.nbytes], at + x.nbytes
    text = json.dumps(header).encode()
    data = b"".join(x.tobytes() for x in tensors.values())
    (folder / "model.safetensors").write_bytes(len(text).to_bytes(8, "little") + text + data)
    config = json.loads((source / "config.json").read_text())
    config |= {"quantization_config": settings} if settings else {}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def in_fp8(tensors, block):
    random, stored = np.random.default_rng(0), dict(tensors)
    for name in (name for name in tensors if name.endswith("_proj.weight")):
        rows, columns = tensors[name].shape
        counts = (-(-rows // block[0]), -(-columns // block[1])) if block else ()
        scales = np.array(random.uniform(0.5, 1.5, counts), "f4")
        stored[name] = tensors[name].astype(ml_dtypes.float8_e4m3fn)
        stored[f"{name}_scale_inv"] = scales
        each = np.kron(scales, np.ones(block, "f4"))[:rows, :columns] if block else scales
        tensors[name] = stored[name].astype("f4") * each
    return stored, {"quant_method": "fp8", "weight_block_size": block}


def in_mxfp4(tensors):
    random, stored = np.random.default_rng(0), dict(tensors)
    for name in (name for name in tensors if name.endswith("_proj")):
        experts, inputs, outputs = stored.pop(name).shape
        codes = random.integers(0, 16, (experts, outputs, inputs // 32, 32), np.uint8)
        powers = random.integers(121, 125, codes.shape[:3], np.uint8)
        stored[f"{name}_blocks"] = codes[..., 0::2] | codes[..., 1::2] << 4
        stored[f"{name}_scales"] = powers
        numbers = codes.view(ml_dtypes.float4_e2m1fn).astype("f4") * 2.0 ** (
            powers[..., None] - 127.0
        )
        tensors[name] = np.float32(numbers).reshape(experts, outputs, inputs).mT
    return stored, {"quant_method": "mxfp4"}


def assert_read_as(tmp_path, source, quantize):
    tensors = load_file(source / "model.safetensors")
    folder = write(tmp_path / "small", source, *quantize(tensors))
    expected = zoo.from_pretrained(write(tmp_path / "plain", source, tensors, None))
    assert_equal(model := zoo.from_pretrained(folder, mesh(tensor=2)), expected)
    zoo.save_pretrained(model, tmp_path / "out")
    assert_equal(zoo.from_pretrained(tmp_path / "out"), expected)


@pytest.mark.parametrize("block", [[16, 5], None])
def test_fp8(block, tmp_path):
    assert_read_as(tmp_path, TINY / "qwen3", lambda tensors: in_fp8(tensors, block))


def test_mxfp4(tmp_path):
    sizes = {"vocab_size": 53, "hidden_size": 64, "intermediate_size": 32, "num_layers": 1}
    config = zoo.models.GPTOSSConfig(**sizes, num_heads=2, num_experts=4)
    zoo.save_pretrained(random_model(zoo.models.GPTOSS, config), tmp_path / "source")
    assert_read_as(tmp_path, tmp_path / "source", in_mxfp4)


@pytest.mark.parametrize(
    "settings, named",
    [({"quant_method": "awq"}, "'awq'"), ({"load_in_4bit": True}, "bitsandbytes")],
)
def test_other_schemes_are_refused_by_name(settings, named, tmp_path):
    with pytest.raises(zoo.UsageError, match=named):
        zoo.from_pretrained(write(tmp_path / "a", TINY / "qwen3", {}, settings))


def test_scales_of_other_blocks_are_refused(tmp_path):
    stored, settings = in_fp8(load_file(TINY / "qwen3/model.safetensors"), [16, 5])
    folder = write(tmp_path / "a", TINY / "qwen3", stored, settings | {"weight_block_size": [8, 8]})
    with pytest.raises(zoo.UsageError, match="weight_block_size"):
        zoo.from_pretrained(folder)
