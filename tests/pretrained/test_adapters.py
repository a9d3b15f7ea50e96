"""LoRA adapters in peft's format, out and in."""

import json
import shutil

import equinox as eqx
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import zoo
from tests.files import edit_json
from tests.helpers import (
    KEY,
    TINY,
    forward,
    held,
    in_peft,
    mesh,
    needs_transformers,
    recorded,
    slow,
    unpadded,
)
from zoo._sharding.layouts import arrays_in, with_arrays

# Fused, transposed and interleaved weights; new heads of each form; each of peft's tasks.
ADAPTED = {
    "llama": ["**.attention.*", "**.down"],
    "gpt2": ["**.query", "**.value", "**.up"],
    "gpt_neox": ["**.key", "**.output"],
    "phi3": ["**.query", "**.value", "**.gate"],
    "gemma3": ["**.query"],
    "mixtral": ["**.query", "**.router"],
    "bert": ["**.query", "head"],
    "roberta": ["**.value"],
    "xlm-roberta": ["**.value"],
    "distilbert": ["**.query"],
    "modernbert": ["**.attention.*"],
    "t5": ["**.query"],
    "vit": ["**.attention.*", "**.up", "**.down"],
    "dinov2": ["**.attention.*", "**.down"],
}


def tuned(name):
    """With random values in whatever would be trained."""
    model = zoo.from_pretrained(TINY / name)
    if "num_classes" in vars(model.config):
        model = zoo.models.with_classes(model, ["a", "b", "c", "d"], key=KEY)
    first, *others = ADAPTED[name]
    # A tied table, and two tables under other names than in memory.
    rows = [3, 40, 7] if name in ("gpt2", "llama", "gpt_neox", "gemma3") else []
    model = zoo.lora.apply(model, first, 2, alpha=6, tokens=rows, key=KEY)
    model = zoo.lora.apply(model, others, 3, key=KEY) if others else model
    trained, frozen = eqx.partition(model, zoo.lora.trainable(model))
    random = np.random.default_rng(0)
    values = [random.normal(0, 0.2, x.shape).astype("f4") for x in arrays_in(trained)]
    return eqx.nn.inference_mode(eqx.combine(with_arrays(trained, values), frozen))


def outputs(model, name, on=None):
    inputs, options, _ = recorded(TINY / name / "io.npz")
    return unpadded(forward(model, inputs, on, **options), options)


def assert_as_in_peft(model, name, folder):
    theirs = unpadded(np.load(folder / "outputs.npy"), recorded(folder / "io.npz")[1])
    np.testing.assert_allclose(outputs(model, name), theirs, 1e-5, 1e-4, False, folder.name)


@pytest.mark.parametrize("name", ["gpt2", slow("bert")])
def test_an_adapter_comes_back_split_over_a_mesh(tmp_path, name):
    zoo.save_pretrained(model := tuned(name), tmp_path, adapter=True)
    size = (tmp_path / "adapter_model.safetensors").stat().st_size
    assert size < (TINY / name / "model.safetensors").stat().st_size / 4
    loaded = zoo.from_pretrained(tmp_path, on := mesh(tensor=2))
    np.testing.assert_allclose(outputs(loaded, name, on), outputs(model, name), 1e-5, 1e-5)
    assert vars(loaded.config).get("labels") == vars(model.config).get("labels")
    assert held(loaded.blocks.layers.attention.query.b)[1] == 12


@pytest.mark.slow
@needs_transformers
def test_peft_reads_ours(tmp_path):
    models = {name: tuned(name) for name in ADAPTED}
    for name, model in models.items():
        zoo.save_pretrained(model, tmp_path / name, adapter=True)
        shutil.copy(TINY / name / "io.npz", tmp_path / name)
    in_peft("run", *(tmp_path / name for name in models))
    for name, model in models.items():
        assert_as_in_peft(model, name, tmp_path / name)


OF_PEFT = {
    "llama": {
        "target_modules": "all-linear",
        "use_rslora": True,
        "rank_pattern": {"0.mlp.up_proj": 3},
        "alpha_pattern": {"k_proj": 5},
        "modules_to_save": ["lm_head"],
    },
    "qwen2": {"layers_to_transform": [1], "bias": "all", "lora_alpha": 32},
    "gpt2": {"target_modules": ["c_attn", "c_proj"], "fan_in_fan_out": True},
    "gpt_neox": {"r": 2},
    "phi3": {"target_modules": ["qkv_proj", "gate_up_proj"]},
    "bert": {"task_type": "SEQ_CLS", "num_labels": 4, "bias": "lora_only"},
    "distilbert": {"task_type": "SEQ_CLS", "target_modules": ["q_lin"]},
    "roberta": {"task_type": "SEQ_CLS"},
    "t5": {"task_type": "SEQ_2_SEQ_LM"},
    "vit": {"target_modules": "all-linear", "modules_to_save": ["classifier", "layernorm_after"]},
    "xlm-roberta": {"task_type": "TOKEN_CLS", "bias": "all", "modules_to_save": ["LayerNorm"]},
    "mistral": {"target_modules": ["q_proj", "lm_head"], "modules_to_save": ["input_layernorm"]},
    "gemma2": {"target_modules": ["q_proj", "lm_head"]},  # which is tied
    "qwen3": {"target_modules": ["q_proj", "embed_tokens"], "modules_to_save": ["norm"]},
    "gemma3": {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]},
    "mixtral": {"target_modules": ["q_proj", "gate"]},
}


@pytest.mark.slow
@needs_transformers
def test_we_read_pefts(tmp_path):
    for name, request in OF_PEFT.items():
        (tmp_path / name).mkdir()
        shutil.copy(TINY / name / "io.npz", tmp_path / name)
        request = request | {"base": str(TINY / name)}
        (tmp_path / name / "request.json").write_text(json.dumps(request))
    in_peft("make", *(tmp_path / name for name in OF_PEFT))
    for name in OF_PEFT:
        assert_as_in_peft(zoo.from_pretrained(tmp_path / name), name, tmp_path / name)


@pytest.fixture(scope="module")
def model():
    return tuned("gpt2")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True, and zoo reads only plain LoRA"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"r": 7}, "its rank and its base imply"),
        ({"base_model_name_or_path": "/gone"}, "whose base is not found"),
        ({"base_model_name_or_path": str(TINY / "llama")}, "no linear layer of zoo's Llama"),
    ],
)
def test_what_would_compute_something_else_is_refused(tmp_path, model, change, message):
    zoo.save_pretrained(model, tmp_path, adapter=True)
    file = tmp_path / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(zoo.UsageError, match=message):
        zoo.from_pretrained(tmp_path)


def test_an_adapter_is_not_written_for_a_base_that_was_trained_too(tmp_path, model):
    moved = jax.tree.map(lambda x: x + 1 if eqx.is_array(x) else x, model.norm)
    with pytest.raises(zoo.UsageError, match=r"ln_f\.weight is not that of"):
        zoo.save_pretrained(eqx.tree_at(lambda m: m.norm, model, moved), tmp_path, adapter=True)
    with pytest.raises(zoo.UsageError, match="has no adapters"):
        zoo.save_pretrained(zoo.lora.merge(model), tmp_path, adapter=True)
    zoo.save_pretrained(model, tmp_path)
    with pytest.raises(zoo.UsageError, match="holds a whole model"):
        zoo.save_pretrained(model, tmp_path, adapter=True)


def test_an_adapter_with_a_larger_vocabulary_is_to_be_merged_in_peft(tmp_path, model):
    zoo.save_pretrained(model, tmp_path, adapter=True)
    file, (tokens, width) = (
        tmp_path / "adapter_model.safetensors",
        model.embedding.base.weight.shape,
    )
    larger = {"base_model.model.transformer.wte.weight": np.zeros((tokens + 2, width), "f4")}
    save_file(load_file(file) | larger, file)
    with pytest.raises(zoo.UsageError, match=r"replaces transformer\.wte.*Merge it with peft"):
        zoo.from_pretrained(tmp_path)


def test_an_adapter_beside_its_bases_config_loads_and_beside_its_weights_is_refused(
    tmp_path, model
):
    zoo.save_pretrained(model, tmp_path, adapter=True)
    shutil.copy(TINY / "gpt2/config.json", tmp_path)
    found = outputs(zoo.from_pretrained(tmp_path), "gpt2")
    np.testing.assert_allclose(found, outputs(model, "gpt2"), 1e-5, 1e-5)
    shutil.copy(TINY / "gpt2/model.safetensors", tmp_path)
    with pytest.raises(zoo.UsageError, match="both a whole model and an adapter"):
        zoo.from_pretrained(tmp_path)


def test_without_a_task_type_the_class_says_what_a_head_labels(tmp_path):
    zoo.save_pretrained(tuned("distilbert"), tmp_path, adapter=True)
    mapping = {"base_model_class": "DistilBertForTokenClassification"}
    edit_json(tmp_path / "adapter_config.json", task_type=None, auto_mapping=mapping)
    assert eqx.filter_eval_shape(zoo.from_pretrained, tmp_path).config.classify == "tokens"
