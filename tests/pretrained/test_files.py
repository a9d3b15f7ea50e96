import json
import shutil

import equinox as eqx
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from safetensors.numpy import load_file, save_file

import zoo
from tests.helpers import (
    TINY,
    arrays,
    assert_equal,
    llama,
    mesh,
    mlp,
    start,
    tokens,
)


def changed(tmp_path, name, tensors=None, **settings):
    folder = shutil.copytree(TINY / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | settings))
    if tensors is not None:
        path = folder / "model.safetensors"
        save_file(tensors(load_file(path)), path)
    return folder


def test_transformers_4_spellings(tmp_path):
    rope = json.loads((TINY / "llama/config.json").read_text())["rope_parameters"]
    old = {"rope_theta": rope.pop("rope_theta"), "rope_scaling": rope, "rope_parameters": None}
    rotary = zoo.from_pretrained(changed(tmp_path, "llama", **old)).config.rotary
    assert rotary == zoo.nn.Rotary(500, 8, 1, 4, 16)


def test_old_names_and_constants(tmp_path):
    def older(tensors):
        tensors = {name.removeprefix("transformer."): x for name, x in tensors.items()}
        return tensors | {"h.0.attn.bias": np.ones(3), "lm_head.weight": tensors["wte.weight"]}

    assert_equal(
        zoo.from_pretrained(changed(tmp_path, "gpt2", older)), zoo.from_pretrained(TINY / "gpt2")
    )


def test_a_pretraining_head_is_left_out_loudly(tmp_path):
    folder = changed(tmp_path, "bert", lambda t: t | {"cls.predictions.bias": np.ones(3)})
    with pytest.warns(UserWarning, match="cls.predictions.bias"):
        zoo.from_pretrained(folder)


@pytest.mark.parametrize(
    ("tensors", "settings", "message"),
    [
        (
            lambda t: {k: x for k, x in t.items() if "1.mlp.up" not in k},
            {},
            "lacks model.layers.1.mlp.up",
        ),
        (lambda t: t | {"model.surplus": np.ones(2)}, {}, "extra tensors, model.surplus"),
        (lambda t: t | {"model.norm.weight": np.ones(2)}, {}, r"norm.weight has shape \(2,\)"),
        (lambda t: t | {"model.norm.weight": np.ones(24, "i1")}, {}, "quantised to I8"),
        (None, {"tie_word_embeddings": True}, "lm_head.weight differs"),
        (None, {"rope_scaling": {"type": "yarn"}}, "rope_type='yarn'"),
        (None, {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        (None, {"hidden_act": "mish"}, "mish"),
        (None, {"model_type": "mamba"}, "model_type='mamba'"),
        (None, {"quantization_config": {"bits": 4}}, "quantization_config"),
        (None, {"architectures": ["Qwen3ForTokenClassification"]}, "TokenClassification"),
        (
            None,
            {
                "use_sliding_window": True,
                "sliding_window": 4,
                "max_window_layers": 1,
                "layer_types": None,
            },
            "only some layers",
        ),
    ],
)
def test_what_we_cannot_load_is_named(tmp_path, tensors, settings, message):
    with pytest.raises(ValueError, match=message):
        zoo.from_pretrained(changed(tmp_path, "qwen3", tensors, **settings))


def test_damaged_folders(tmp_path):
    folder = changed(tmp_path, "llama")
    first = min(folder.glob("*.safetensors"))
    first.write_bytes(first.read_bytes()[:-9])
    with pytest.raises(ValueError, match=f"{first.name} is truncated"):
        zoo.from_pretrained(folder)
    first.unlink()
    with pytest.raises(ValueError, match=f"has no {first.name}"):
        zoo.from_pretrained(folder)
    (folder / "model.safetensors.index.json").rename(folder / "pytorch_model.bin")
    with pytest.raises(ValueError, match="never opens a pickle"):
        zoo.from_pretrained(folder)
    with pytest.raises(ValueError, match="is not a folder"):
        zoo.from_pretrained(tmp_path / "absent")


def test_shapes_need_only_the_config(tmp_path):
    shutil.copy(TINY / "gpt2/config.json", tmp_path)
    shapes = eqx.filter_eval_shape(zoo.from_pretrained, tmp_path)
    assert shapes.blocks.layers.attention.query.weight.shape == (2, 24, 24)


def test_bfloat16_in_and_out_replacing_an_earlier_export(tmp_path):
    model = zoo.from_pretrained(TINY / "gpt2", dtype=jnp.bfloat16)
    assert {x.dtype for x in arrays(model)} == {jnp.dtype("bfloat16")}
    zoo.save_pretrained(zoo.from_pretrained(TINY / "vit"), tmp_path)
    zoo.save_pretrained(model, tmp_path, max_file_bytes=9000)
    assert_equal(zoo.from_pretrained(tmp_path), model)


def test_gpt2s_fused_projection_is_split_in_whole_heads():
    fused = load_file(TINY / "gpt2/model.safetensors")["transformer.h.1.attn.c_attn.weight"]
    attention = zoo.from_pretrained(TINY / "gpt2", mesh(tensor=4)).blocks.layers.attention
    for part, layer in enumerate((attention.query, attention.key, attention.value)):
        for head, shard in enumerate(layer.weight.addressable_shards):
            assert_equal(shard.data[1], fused.reshape(24, 3, 4, 6)[:, part, head].T)


@pytest.mark.slow
def test_tied_embeddings_stay_one_leaf(tmp_path):
    model = llama(tie_embeddings=True)
    trainer, state = start(mesh(tensor=2), model, optax.adam(0.1), zoo.losses.language_modeling)
    trained = trainer.step(state, {"tokens": tokens(2, 8)})[0].model
    zoo.save_pretrained(trained, tmp_path)
    assert "lm_head.weight" not in load_file(tmp_path / "model.safetensors")
    again = zoo.from_pretrained(tmp_path)
    assert again.head is None and [x.shape for x in arrays(again)].count((96, 32)) == 1
    assert_equal(again, trained)


def test_what_transformers_could_not_load_is_not_written(tmp_path):
    with pytest.raises(ValueError, match="no Hugging Face form"):
        zoo.save_pretrained(mlp(), tmp_path)
    with pytest.raises(ValueError, match="no such combination"):
        zoo.save_pretrained(llama(qk_norm=True, feed_forward_bias=True), tmp_path)
    assert not any(tmp_path.iterdir())


def test_options_replace_fields_of_the_config():
    model = zoo.from_pretrained(TINY / "bert", remat=True, sequence_parallel=True)
    assert model.blocks.remat and model.blocks.layers.sequence_parallel
    with pytest.raises(ValueError, match="BERTConfig has no rematt"):
        zoo.from_pretrained(TINY / "bert", rematt=True)
