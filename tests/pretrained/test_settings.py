"""Configs as transformers 4 spells them, and what is refused."""

import dataclasses
import json
import shutil

import equinox as eqx
import pytest

import zoo
from tests.files import edit_json
from tests.helpers import TINY


def stored(name):
    return json.loads((TINY / name / "config.json").read_text())


def config_from(folder, contents):
    (folder / "config.json").write_text(json.dumps(contents))
    return dataclasses.replace(
        eqx.filter_eval_shape(zoo.from_pretrained, folder).config, extras=None
    )


def flat_rope(rope):
    """With `type` for `rope_type`, as the older checkpoints have it."""
    scaling = {
        key: x for key, x in rope.items() if key not in ("rope_theta", "partial_rotary_factor")
    }
    scaling["type"] = scaling.pop("rope_type")
    return {
        "rope_theta": rope["rope_theta"],
        "rope_scaling": None if len(scaling) == 1 else scaling,
    }


def in_version_4(name):
    new = stored(name)
    rope = new.pop("rope_parameters")
    new.pop("layer_types", None)
    if name == "gemma3":
        local = {"rope_local_base_freq": rope["sliding_attention"]["rope_theta"]}
        return new | flat_rope(rope["full_attention"]) | local | {"sliding_window_pattern": 2}
    if name == "modernbert":
        return new | {"global_rope_theta": 160_000, "local_rope_theta": 10_000}
    if name == "gpt_neox":
        own = {"rotary_emb_base": rope["rope_theta"], "rotary_pct": rope["partial_rotary_factor"]}
        return new | own | {"rope_scaling": flat_rope(rope)["rope_scaling"]}
    if "num_local_experts" in new and name == "qwen3_moe":
        new["num_experts"] = new.pop("num_local_experts")
    return new | flat_rope(rope)


ROTARY = ["gemma2", "gemma3", "phi3", "olmo2", "gpt_neox", "qwen3_moe", "deepseek_v3", "modernbert"]


@pytest.mark.parametrize("name", ROTARY)
def test_both_spellings_describe_one_model(name, tmp_path):
    def model_from(contents):
        config = config_from(tmp_path, contents)
        if "local_layers" not in vars(config):
            return config
        each = (config.local_layers * config.num_layers)[: config.num_layers]
        return dataclasses.replace(config, local_layers=each)

    assert model_from(in_version_4(name)) == model_from(stored(name))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("phi3", {"rope_scaling": {"type": "longrope", "short_factor": [1]}}, "rope_scaling"),
        ("olmo2", {"rope_parameters": {"rope_type": "dynamic", "factor": 2}}, "'dynamic'"),
        ("olmo2", {"rope_parameters": {"rope_type": "linear"}}, "but not its factor"),
        ("olmo2", {"partial_rotary_factor": 0.5}, "partial_rotary_factor=0.5"),
        ("gemma2", {"layer_types": ["chunked_attention"] * 4}, "chunked_attention"),
        ("gemma2", {"layer_types": ["full_attention"]}, "1 layer_types, but 4 layers"),
        ("gemma3", {"use_bidirectional_attention": True}, "use_bidirectional_attention"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func"),
        ("deepseek_v3", {"quantization_config": {"fmt": "e4m3"}}, "quantization_config"),
        ("gpt_neox", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("roberta", {"position_embedding_type": "relative_key"}, "relative_key"),
        ("distilbert", {"architectures": ["DistilBertForQuestionAnswering"]}, "QuestionAnswering"),
        ("mpnet", {"relative_attention_num_buckets": 16}, "relative_attention_num_buckets"),
        ("bart", {"encoder_layerdrop": 0.1}, "encoder_layerdrop"),
        ("t5", {"architectures": ["T5EncoderModel"]}, "T5EncoderModel"),
        ("whisper", {"apply_spec_augment": True}, "apply_spec_augment"),
        ("convnext", {"hidden_act": "mish"}, "'mish'"),
    ],
)
def test_a_setting_is_refused_by_name_with_its_repository(name, changes, message, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(stored(name) | changes))
    with pytest.raises(zoo.UsageError, match=f"{tmp_path.name}: .*{message}"):
        zoo.from_pretrained(tmp_path)


def test_phi_3_does_without_the_code_that_it_names(tmp_path):
    named = stored("phi3") | {"auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"}}
    assert config_from(tmp_path, named) == config_from(tmp_path, stored("phi3"))


def test_timm_is_called_what_it_is(tmp_path):
    (tmp_path / "config.json").write_text('{"architecture": "resnet18", "num_classes": 1000}')
    with pytest.raises(zoo.UsageError, match="is a timm checkpoint, of a resnet18"):
        zoo.from_pretrained(tmp_path)


@pytest.mark.parametrize("name", ["t5", "mpnet"])
def test_a_bias_on_scores_rules_out_fused_attention(name):
    with pytest.raises(zoo.UsageError, match="cannot add the bias on scores"):
        zoo.from_pretrained(TINY / name, implementation="splash")


def test_a_round_trip_writes_back_what_was_not_changed(tmp_path):
    shutil.copytree(TINY / "bert-classifier", tmp_path / "a")
    identity = "torch.nn.modules.linear.Identity"
    kept = {"sbert_ce_default_activation_function": identity, "gradient_checkpointing": False}
    edit_json(tmp_path / "a/config.json", **kept)
    zoo.save_pretrained(zoo.from_pretrained(tmp_path / "a"), tmp_path / "b")
    before, after = (json.loads((tmp_path / x / "config.json").read_text()) for x in "ab")
    assert before.keys() - after.keys() <= {"dtype", "transformers_version"}
    assert after | kept == after


@pytest.mark.parametrize("name", ["t5", "bart", "whisper"])
def test_a_decoder_that_sees_ahead_is_refused(tmp_path, name):
    shutil.copytree(TINY / name, tmp_path / name)
    edit_json(tmp_path / name / "config.json", is_causal=False)
    with pytest.raises(zoo.UsageError, match="is_causal"):
        zoo.from_pretrained(tmp_path / name)
