"""The family in the manual, and what a table of names can describe."""

import dataclasses
import re
from pathlib import Path

import equinox as eqx
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import zoo
from tests.helpers import KEY, assert_equal, cli, mesh
from zoo import nn
from zoo.models import Family, StoredWeight
from zoo.models._formats import registry

PAGE = (Path(__file__).parents[2] / "docs/how-to/add-a-family.md").read_text()
SOURCE = re.search(r'```python title="tiny.py"\n(.*?)```', PAGE, re.S)[1]


@pytest.fixture(autouse=True)
def _own_registry(monkeypatch):
    monkeypatch.setattr(registry, "_by_type", dict(registry._by_type))


@pytest.fixture
def tiny():
    exec(SOURCE, names := {"__name__": "builtins"})
    return names["TINY"]


def built(family, config):
    return zoo.testing.with_random_weights(eqx.filter_eval_shape(family.model, config, key=KEY))


@pytest.mark.slow
def test_the_command_imports_a_family(tiny, tmp_path):
    zoo.save_pretrained(model := built(tiny, tiny.example(1)), tmp_path)
    letters = zoo.data.Tokenizer.of_characters(map(chr, range(65, 65 + 53)))
    (tmp_path / "tokenizer.json").write_text(letters.definition)
    (tmp_path / "tiny.py").write_text(SOURCE)
    expected = "AB" + letters.decode(zoo.generate(model, [[0, 1]], 3)[0])
    del registry._by_type["tiny"]
    line = "generate", tmp_path, "AB", "--max-new-tokens", 3
    with pytest.raises(zoo.UsageError, match=r"model_type='tiny'.*register_family"):
        cli(*line)
    assert cli("--import", tmp_path / "tiny.py", *line) == expected + "\n"


def test_the_checks_find_a_table_that_loses_a_weight(tiny):
    def names(config):
        return tiny.names(config) | {"blocks.layers.feed_forward_norm": "h.{}.norm1"}

    zoo.models.register_family(wrong := dataclasses.replace(tiny, names=names))
    with pytest.raises(zoo.UsageError, match=r"attention_norm\.weight and .* one place"):
        zoo.testing.assert_family_works(wrong)


def test_the_checks_find_a_setting_that_an_export_loses(tiny):
    def write(config):
        return {"model_type": "tiny", "sizes": vars(config) | {"heads": 4, "kv_heads": 2}}

    zoo.models.register_family(wrong := dataclasses.replace(tiny, write_config=write))
    with pytest.raises(zoo.UsageError, match=r"cannot hold this model's .*\.num_heads"):
        zoo.testing.assert_family_works(wrong)


def test_the_checks_find_a_lost_setting_that_no_layer_holds():
    gemma = registry.family_for("gemma2")

    def write(config):
        return gemma.write_config(config) | {"final_logit_softcapping": 0.5}

    zoo.models.register_family(
        wrong := dataclasses.replace(gemma, write_config=write), replace=True
    )
    with pytest.raises(AssertionError, match="computes something else"):
        zoo.testing.assert_family_works(wrong)


def test_our_model_types_are_not_taken_by_accident(tiny):
    with pytest.raises(zoo.UsageError, match="belongs to zoo's Llama"):
        zoo.models.register_family(dataclasses.replace(tiny, model_types=("qwen2",)))


@dataclasses.dataclass(frozen=True)
class Sizes:
    heads: int = 4


class TwoStacks(eqx.Module):
    shared: dict
    encoder: nn.Stack
    decoder: nn.Stack
    config: Sizes = eqx.field(static=True)

    def __init__(self, config, *, key):
        self.shared, self.config = {"table": nn.Embedding(5, 8, key=key)}, config
        self.encoder = nn.Stack(lambda key: nn.Attention(8, 4, 2, key=key), 2, key=key)
        self.decoder = nn.Stack(lambda key: nn.Attention(8, 4, use_bias=True, key=key), 3, key=key)


def two_stack_names(config):
    names = {"shared.table": "shared"}
    for stack in ("encoder", "decoder"):
        names[f"{stack}.layers.output"] = stack + ".{}.out"
    for i, part in enumerate(("query", "key", "value")):
        unequal = StoredWeight(name="encoder.{}.qkv", parts=(4, 2, 2), part=i)
        by_head = StoredWeight(name="decoder.{}.qkv", parts=(1, 1, 1), part=i, interleave=4)
        names |= {f"encoder.layers.{part}": unequal, f"decoder.layers.{part}": by_head}
    return names


def test_unequal_parts_parts_by_head_and_two_stacks(tmp_path):
    family = Family(
        model=TwoStacks,
        model_types=("two",),
        read_config=lambda *_: Sizes(),
        write_config=lambda _: {"model_type": "two"},
        names=two_stack_names,
        tied={"encoder.embed.weight": "shared.weight", "decoder.embed.weight": "shared.weight"},
    )
    zoo.models.register_family(family)
    zoo.save_pretrained(model := built(family, Sizes()), tmp_path)
    stored, encoder, decoder = (
        load_file(tmp_path / "model.safetensors"),
        model.encoder[1],
        model.decoder[2],
    )
    fused = np.concatenate([encoder.query.weight, encoder.key.weight, encoder.value.weight])
    assert_equal(stored["encoder.1.qkv.weight"], fused)
    assert_equal(
        stored["decoder.2.qkv.weight"].reshape(4, 3, 2, 8)[:, 1].reshape(8, 8), decoder.key.weight
    )
    assert_equal(stored["decoder.2.qkv.bias"].reshape(4, 3, 2)[:, 2].ravel(), decoder.value.bias)
    assert stored["shared.weight"].shape == (5, 8)

    copies = dict.fromkeys(family.tied, stored["shared.weight"])
    save_file(stored | copies, tmp_path / "model.safetensors")
    loaded = zoo.from_pretrained(tmp_path, mesh(tensor=2))
    assert_equal((loaded.encoder, loaded.decoder), (model.encoder, model.decoder))
