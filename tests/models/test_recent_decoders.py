"""What the families with recurrent layers, shared keys, sinks and LongRoPE add."""

import equinox as eqx
import jax
import numpy as np
import pytest

import zoo
from tests.helpers import (
    KEY,
    TINY,
    assert_close,
    assert_equal,
    deep,
    mesh,
    random_model,
    slow,
    tokens,
)
from zoo import nn
from zoo._kernels import using
from zoo.models._formats.registry import family_named


@pytest.mark.parametrize("name", [slow("Qwen3_5"), deep("Gemma4"), deep("GPTOSS"), deep("LFM2")])
def test_they_are_language_models(name):
    family, on = family_named(name), mesh(context=2, tensor=2)
    model = random_model(family.model, family.example(2))
    zoo.testing.assert_language_model(model, on, kernels=["cpu"])


def test_layers_that_borrow_keys_keep_no_cache():
    model = eqx.filter_eval_shape(zoo.from_pretrained, TINY / "gemma4_text")
    cache = eqx.filter_eval_shape(lambda blocks: blocks.init_cache(100), model.blocks)
    rows = sum(x.size for x in jax.tree.leaves(cache) if x.dtype == np.float32)
    assert rows == 2 * (2 * 4 * 2 * 4 + 2 * 100 * 2 * 8)  # two local layers and two global, of 8


def test_a_borrower_needs_a_lender_like_itself():
    def block(**options):
        return nn.Block(
            nn.Attention(8, 2, **options, key=KEY), nn.Linear(8, 8, key=KEY), None, None
        )

    x = np.ones((3, 8), "f4")
    with pytest.raises(zoo.UsageError, match="no earlier part of its Series lends"):
        jax.eval_shape(lambda: nn.Series([block(), block(borrows="a")])(x))
    with pytest.raises(zoo.UsageError, match="its lender's causal, window"):
        jax.eval_shape(lambda: nn.Series([block(lends="a"), block(borrows="a", window=2)])(x))


def test_sinks_in_blocks_equal_the_reference(monkeypatch):
    monkeypatch.setattr("zoo._kernels.attention.forms.LONGEST_DENSE", 4)
    layer = random_model(nn.Attention, 8, 4, 2, 4, causal=True, window=40, sinks=True)
    x, mask = np.random.default_rng(0).standard_normal((150, 8), np.float32), np.arange(150) > 3

    def results():
        return eqx.filter_jit(eqx.filter_value_and_grad(lambda m: (m(x, mask=mask) ** 2).mean()))(
            layer
        )

    with using("reference"):
        expected = results()
    assert np.abs(expected[1].sinks).min() > 1e-4
    assert_close(results(), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("beams", [1, 2])
def test_longrope_reads_each_text_again_when_it_grows_long(beams):
    class Uncached(eqx.Module):
        model: eqx.Module

        def __call__(self, tokens):
            return self.model(tokens)

    model, prompts = (
        zoo.from_pretrained(TINY / "phi3-long"),
        [list(tokens(14)), list(tokens(13, seed=1))],
    )
    options = {"num_beams": beams, "eos_id": []}
    found = zoo.generate(model, prompts, 4, **options)
    for prompt, row in zip(prompts, found, strict=True):
        assert_equal(row, zoo.generate(Uncached(model), [prompt], 4, **options)[0])


def test_longrope_goes_by_each_texts_own_length():
    rotary = nn.Rotary(
        original_length=4, scaling="longrope", short_factors=(1, 2), long_factors=(3, 9)
    )
    layer = random_model(nn.Attention, 8, 2, causal=True, rotary=rotary)
    call = eqx.filter_jit(lambda layer, x, **options: layer(x, **options))
    x = np.random.default_rng(0).standard_normal((9, 8), np.float32)
    packed = call(layer, x, segment_ids=np.repeat([0, 1], [4, 5]))
    assert_close(packed, np.concatenate([call(layer, x[:4]), call(layer, x[4:])]), atol=1e-5)
    _, cache = call(layer, x[:4], cache=layer.init_cache(9))
    assert np.isnan(call(layer, x[4:5], cache=cache)[0]).all()
