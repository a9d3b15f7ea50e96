"""Outputs, gradients, steps and shard shapes on a mesh, against one device with references."""

import dataclasses

import equinox as eqx
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import zoo
from tests.helpers import KEY, draws, each_structure, mesh, random_model, tokens
from tests.split_coverage import USES
from zoo import nn
from zoo._sharding.layouts import usable_axes
from zoo.models._decoders import gpt2_format, llama_format
from zoo.testing import strategies
from zoo.testing.strategies._case import Code

pytestmark = pytest.mark.filterwarnings("ignore::zoo.ShardingWarning")

# One form an example, since each is a compilation.
KERNELS = st.sampled_from([["cpu"], ["accelerator"]])
QUICK = (nn.Linear, nn.Conv2d, nn.Embedding, nn.OutputHead, nn.FeedForward)
# These meshes fill the table of split_coverage.py, whatever is drawn.
GRID = [
    (cls, ("tensor",) if axis == "tensor" else ("tensor", axis))
    for cls in (*QUICK, nn.Attention, nn.MixtureOfExperts)
    for axis in USES[cls]
]
GRID += [
    (nn.Block, ("tensor", "context")),
    (nn.Stack, ("tensor", "fsdp", "data")),
    (nn.Stack, ("pipeline", "data")),
    (nn.Stack, ("expert", "context")),
]


@pytest.mark.parametrize(
    ("layer", "axes"), GRID, ids=[f"{cls.__name__}-{'-'.join(axes)}" for cls, axes in GRID]
)
def test_a_layer_trains_on_each_axis(count, layer, axes):
    @given(strategies.layers(layer, axes=axes, awkward=False), KERNELS)
    @draws(4 if layer in QUICK else 3)
    def check(case, kernels):
        case.assert_same_training(steps=1, kernels=kernels)
        count(case)

    check()


@given(strategies.layers(), KERNELS)
@draws(25)
def test_any_layers_outputs(count, case, kernels):
    case.assert_same_outputs(kernels=kernels)
    count(case)


@given(strategies.layers(nn.BatchNorm), KERNELS)
@draws(3)
def test_statistics_span_the_mesh(count, case, kernels):
    case.assert_same_training(kernels=kernels)
    count(case)


@pytest.mark.ci
@given(strategies.with_trainer_options(strategies.models()), KERNELS)
@draws(8)
def test_a_composed_model_trains_with_any_options(count, case, kernels):
    case.assert_same_training(kernels=kernels)
    count(case)


@pytest.mark.parametrize("family", [gpt2_format.FAMILY, llama_format.FAMILY], ids=["GPT2", "Llama"])
@given(st.data(), KERNELS)
@draws(1)
def test_a_family_trains_with_any_options(count, family, data, kernels):
    cases = strategies.families(family, axes=["tensor", "data"])
    case = data.draw(strategies.with_trainer_options(cases))
    case.assert_same_training(steps=1, kernels=kernels)
    count(case)


@pytest.mark.parametrize("family", each_structure(quick=[]))
@given(st.data())
@draws(1)
def test_a_familys_adapters_train_on_the_rest_of_its_axes(count, family, data):
    """tests/models/test_registry.py has data, fsdp and tensor."""
    usable = usable_axes(eqx.filter_eval_shape(family.model, family.example(2), key=KEY))
    axes = [axis for axis in usable if axis in ("context", "expert", "pipeline")]
    case = data.draw(strategies.families(family, axes=axes))
    adapted = Code(f"zoo.lora.apply({case._model}, '**', 2, key=key)")
    case = dataclasses.replace(case, _model=adapted)
    case.assert_same_training(steps=1, kernels=["cpu"], trainable=Code("zoo.lora.trainable(model)"))
    count(case)


@pytest.mark.ci
@given(strategies.with_trainer_options(strategies.families()), KERNELS)
@draws(2)
def test_any_family_trains_on_any_mesh(count, case, kernels):
    case.assert_same_training(steps=1, kernels=kernels)
    count(case)


@pytest.mark.ci
@given(strategies.meshes(min_devices=2, axes=["data", "fsdp", "tensor"]), st.integers(1, 5))
@draws(2)
def test_splash_trains_on_a_mesh(count, on, size):
    layer = random_model(nn.Attention, 16, 8, 2, causal=True, implementation="splash")
    random = np.random.default_rng(0)
    batch = {"x": random.standard_normal((size, 9, 16), "f4"), "mask": tokens(size, 9) > 9}
    zoo.testing.assert_same_training(
        layer, strategies.loss_fn, batch, on, steps=1, kernels=["accelerator"]
    )
    count()


@given(st.sampled_from([(8, 2, 4), (12, 2, 3), (12, 4, 6), (4, 1, 2)]), KERNELS)
@draws(3)
def test_key_heads_that_tensor_does_not_divide(count, sizes, kernels):
    heads, kv_heads, devices = sizes
    layer, x = random_model(nn.Attention, 8, heads, kv_heads, 2), np.float32(tokens(2, 5, 8) / 53)
    zoo.testing.assert_same_outputs(layer, x, meshes=mesh(tensor=devices), kernels=kernels)
    count()
