"""An export computes what its model does, whatever the settings, or is refused."""

import dataclasses
import json
import re

import equinox as eqx
import numpy as np
import pytest

import zoo
from tests.helpers import KEY, each_family, on_random_weights
from zoo import models, nn
from zoo._base import with_fields
from zoo._pretrained.faithful import check_faithful
from zoo._pretrained.load import skeleton
from zoo._pretrained.table import entries
from zoo.models import image_side, inputs_of

SIZES = {"vocab_size": 16, "hidden_size": 8, "num_layers": 1, "num_heads": 2}
MIXTRAL = models.MixtralConfig(
    **SIZES, intermediate_size=8, num_experts=2, rotary=nn.Rotary(original_length=2)
)


def other_configs(config):
    """Each with one number or switch changed."""
    for field in dataclasses.fields(config):
        value = getattr(config, field.name)
        if field.type is bool:
            yield {field.name: not value}
        elif field.type in (float, float | None):
            yield {field.name: (value or 0) / 2 + 0.125}
        elif field.type in (int, int | None):
            yield {field.name: 2 * (value or 4)}


def program(family, config):
    model = eqx.nn.inference_mode(skeleton(family, config))
    inputs = [
        np.zeros(shape, "i4" if vocabulary else "f4")
        for shape, vocabulary in inputs_of(family.kind, config, 8, image_side(config, 64)).values()
    ]
    traced = eqx.filter_make_jaxpr(lambda model, *inputs: model(*inputs))(model, *inputs)[0]
    return re.sub("0x[0-9a-f]+", "", str(traced)), [np.array(x).tolist() for x in traced.consts]


@pytest.mark.parametrize("family", each_family(quick=["Mixtral"]))
def test_a_setting_that_an_export_loses_changes_nothing(family):
    exported = 0
    for change in other_configs(family.example(2)):
        try:
            config = dataclasses.replace(family.example(2), **change)
            model, stored = skeleton(family, config), family.write_config(config)
            table = entries(model, family)
            check_faithful(model, table, stored, family)
        except zoo.UsageError:
            continue
        exported += 1
        names = {entry.stored.name.removeprefix(family.prefix) for entry in table}
        read = family.read_config(json.loads(json.dumps(stored)), names)
        if not change.items() <= vars(read).items():
            assert program(family, read) == program(family, config), change
    assert exported


def test_mixtrals_queries_grow_but_not_in_a_checkpoint(tmp_path):
    growing = dataclasses.replace(MIXTRAL, query_growth=0.5)
    model = on_random_weights(lambda: models.Mixtral(growing, key=KEY))
    assert model.blocks.layers.attention.query_growth == 0.5
    with pytest.raises(zoo.UsageError, match=r"cannot hold this model's .*\.query_growth"):
        zoo.save_pretrained(model, tmp_path)


@pytest.mark.parametrize(
    "layer, name, value",
    [
        ("attention", "rotary", nn.Rotary(500.0)),
        ("feed_forward", "routing", nn.Routing(normalise=False)),
    ],
)
def test_a_layer_with_other_settings_than_the_configs_is_refused(layer, name, value, tmp_path):
    def part(model):
        return getattr(model.blocks.layers, layer)

    model = on_random_weights(lambda: models.Mixtral(MIXTRAL, key=KEY))
    edited = eqx.tree_at(part, model, with_fields(part(model), **{name: value}))
    with pytest.raises(zoo.UsageError, match=rf"{layer}\.{name} is not as this model's config"):
        zoo.save_pretrained(edited, tmp_path)
